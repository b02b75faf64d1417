#include "engine/policies/neighborhood.h"
#include "engine/policies/scan.h"

namespace dtr::engine {
namespace {

class Largest final : public Policy {
 public:
  Value& choose_victim(const Engine& engine) override {
    return lowest(engine, [&](const Value& value) { return -value.bytes; });
  }
};

}  // namespace

std::unique_ptr<Policy> make_largest() { return std::make_unique<Largest>(); }

}  // namespace dtr::engine
