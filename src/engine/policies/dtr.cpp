// Evicts the lowest cost / (bytes * staleness), counting evicted ancestors and descendants too.
#include "engine/policies/ranked.h"

namespace dtr::engine {
namespace {

class Dtr final : public RankedPolicy {
 public:
  Dtr() : RankedPolicy(Score::kWeightPerStaleness) {}

 private:
  double weight(const Value& value) override {
    double cost = neighborhood_.ancestor_cost(engine(), value);
    const auto has_evicted_output = [](const Operator& op) {
      return std::ranges::any_of(op.outputs, Neighborhood::is_evicted);
    };
    neighborhood_.dependents(engine(), value, has_evicted_output, [&](const Operator& op) {
      cost += static_cast<double>(op.cost);
      return true;
    });
    return cost_per_byte(value, cost);
  }
};

}  // namespace

std::unique_ptr<AttachedPolicy> make_dtr() { return std::make_unique<Dtr>(); }

}  // namespace dtr::engine
