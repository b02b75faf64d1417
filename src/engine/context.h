#pragma once

#include "engine/backend.h"
#include "engine/link.h"
#include "engine/policy.h"

namespace dtr::engine {

struct Counters {
  std::int64_t evictions = 0;
  std::int64_t recomputed_ops = 0;
  std::int64_t planned_steps = 0;  // That followed a plan to its end.
  Nanos base_cost = 0;
  Nanos recompute_cost = 0;
  Nanos search_time = 0;  // Wall-clock time spent choosing victims and planning.
  std::int64_t fetches = 0;
  std::int64_t tiled_ops = 0;  // First runs and replays.
  std::int64_t split_ops = 0;  // First runs.
  Bytes offloaded_bytes = 0;
  Nanos transfer_wait = 0;  // As the link models it.
  // The part of that which was for values that only replays read before they left again. It is a
  // cost of recomputation, where the rest is one of the step itself.
  Nanos needless_wait = 0;

  Nanos lost_time() const { return recompute_cost + transfer_wait; }
};

// What all parts of one engine work with.
struct Context : Backend {
  Policy* policy = nullptr;
  Bytes limit = kNoLimit;
  Link link;  // Its capacity falls to what it holds when a store fails.
  Counters counters;
  // Counts the waits during which others have used the engine; see Note [Waiting for a disk].
  std::uint64_t interferences = 0;

  // The sum of the costs of all runs, replays and waits for transfers so far.
  Nanos now() const { return counters.base_cost + counters.lost_time(); }
  // Whether the link's model has the value on its way, so that using its buffer would wait.
  bool is_in_transit(const Value& value) const {
    return value.is_in_transfer() && value.offloading.transfer_end > now();
  }
  // In this form nothing overflows, even for kNoLimit and a huge or negative request.
  bool fits(Bytes bytes) const { return memory->bytes_in_use() - limit <= -bytes; }
};

}  // namespace dtr::engine
