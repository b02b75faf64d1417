#include "engine/policies/neighborhood.h"
#include "engine/policies/scan.h"

namespace dtr::engine {
namespace {

class Dtr final : public Policy {
 public:
  Value& choose_victim(const Engine& engine) override {
    return lowest(engine, [&](const Value& value) {
      return (evicted_cost(value, true) + evicted_cost(value, false)) /
             (value.bytes * staleness(engine, value));
    });
  }
};

}  // namespace

std::unique_ptr<Policy> make_dtr() { return std::make_unique<Dtr>(); }

}  // namespace dtr::engine
