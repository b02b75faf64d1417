#include "engine/policies/neighborhood.h"
#include "engine/policies/scan.h"

namespace dtr::engine {
namespace {

class Msps final : public Policy {
 public:
  Value& choose_victim(const Engine& engine) override {
    return lowest(engine,
                  [&](const Value& value) { return evicted_cost(value, true) / value.bytes; });
  }
};

}  // namespace

std::unique_ptr<Policy> make_msps() { return std::make_unique<Msps>(); }

}  // namespace dtr::engine
