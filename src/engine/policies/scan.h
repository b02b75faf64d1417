#pragma once

#include "engine/engine.h"

namespace dtr::engine {

// The evictable value with the lowest score; the oldest of them if several tie.
template <typename Score>
Value& lowest(const Engine& engine, Score score) {
  Value* best = nullptr;
  double best_score = 0;
  for (Value* value : engine.evictable()) {
    const auto candidate = static_cast<double>(score(*value));
    if (best == nullptr || candidate < best_score ||
        (candidate == best_score && value->id < best->id)) {
      best = value;
      best_score = candidate;
    }
  }
  return *best;
}

inline double staleness(const Engine& engine, const Value& value) {
  return static_cast<double>(engine.now() - value.last_use) + 1;
}

}  // namespace dtr::engine
