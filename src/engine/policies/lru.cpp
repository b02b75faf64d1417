#include <algorithm>
#include <tuple>

#include "engine/engine.h"

namespace dtr::engine {
namespace {

class Lru final : public Policy {
 public:
  Value& choose_victim(const Engine& engine) override {
    const auto pool = engine.evictable();
    return **std::min_element(pool.begin(), pool.end(), [](const Value* a, const Value* b) {
      return std::tie(a->last_use, a->id) < std::tie(b->last_use, b->id);
    });
  }
};

}  // namespace

std::unique_ptr<Policy> make_lru() { return std::make_unique<Lru>(); }

}  // namespace dtr::engine
