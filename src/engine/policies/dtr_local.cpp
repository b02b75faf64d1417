#include "engine/policies/neighborhood.h"
#include "engine/policies/scan.h"

namespace dtr::engine {
namespace {

class DtrLocal final : public Policy {
 public:
  Value& choose_victim(const Engine& engine) override {
    return lowest(engine, [&](const Value& value) {
      return value.producer->cost / (value.bytes * staleness(engine, value));
    });
  }
};

}  // namespace

std::unique_ptr<Policy> make_dtr_local() { return std::make_unique<DtrLocal>(); }

}  // namespace dtr::engine
