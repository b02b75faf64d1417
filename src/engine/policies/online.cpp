#include "engine/policies/online.h"

namespace dtr::engine {
namespace {

constexpr double kSharedCost = 0.1;
constexpr double kPendingPenalty = 4;
constexpr int kMaxWalk = 256;

// Dividing the square by the staleness ranks as dividing by the staleness's root does.
double square(double x) { return x * x; }

}  // namespace

double OnlinePolicy::bound(const Value& value) { return square(cost_per_byte(value, 0)); }

double OnlinePolicy::weight(const Value& value) {
  double cost = 0;
  int steps = 0;
  const auto add = [&](const Operator& op) {
    cost += static_cast<double>(op.cost) * (op.wanted_outputs > 0 ? kSharedCost : 1);
    return ++steps < kMaxWalk;
  };
  neighborhood_.ancestors(engine(), value, add);
  steps = 0;
  if (value.demand > 0) {
    neighborhood_.dependents(
        engine(), value, [](const Operator& op) { return op.wanted_outputs > 0; }, add);
  }
  return square(cost_per_byte(value, cost) * (value.pending > 0 ? kPendingPenalty : 1));
}

std::unique_ptr<Policy> make_online() { return std::make_unique<OnlinePolicy>(); }

}  // namespace dtr::engine
