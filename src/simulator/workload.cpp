#include "simulator/workload.h"

#include <algorithm>
#include <utility>

#include "engine/policy.h"

namespace dtr::simulator {

using Status = engine::SimulationResult::Status;

std::string_view Outcome::status() const {
  if (ok()) return "ok";
  return result.status == Status::kThrashed ? "thrashed" : "out_of_memory";
}

double Outcome::slowdown() const {
  if (result.base_cost == 0) return 1;
  return static_cast<double>(result.base_cost + result.recompute_cost) /
         static_cast<double>(result.base_cost);
}

Workload::Workload(std::string name, logger::Log log) : name(std::move(name)), log(std::move(log)) {
  for (const engine::Event& event : this->log.trace) {
    if (event.kind != engine::Event::Kind::kCall) continue;
    ++operators;
    base_cost += event.call.cost;
  }
  // Without a limit the policy has no say, so this takes one that keeps no books.
  const Outcome unlimited = simulate(Budget(), "lru", std::numeric_limits<double>::infinity());
  if (!unlimited.ok()) {
    throw logger::LogError(this->name +
                           ": the log's own evictions cause too much recomputation to simulate");
  }
  unlimited_peak = unlimited.result.peak_bytes;
}

Outcome Workload::simulate(const Budget& budget, std::string_view policy, double max_slowdown,
                           engine::Probe* probe) const {
  constexpr double kLongestCountableTime = 0x1p61;
  const double ceiling = kLongestCountableTime / std::max(1.0, static_cast<double>(base_cost));
  const engine::SimulationOptions options{.limit = budget.resolve(unlimited_peak),
                                          .policy = engine::find_policy(policy).name,
                                          .max_slowdown = std::min(max_slowdown, ceiling),
                                          .probe = probe};
  return {this, options.policy, budget, options.limit, engine::simulate(log.trace, options)};
}

}  // namespace dtr::simulator
