#include "simulator/workload.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "engine/lowest.h"
#include "engine/policies/registry.h"

namespace dtr::simulator {
namespace {

using engine::Event;
using engine::ValueId;
using Status = engine::SimulationResult::Status;

// The engine takes a constant to last as long as an operator reads it. But a log that began in the
// middle of a step has constants that are then overwritten or handed over. Here the first kind is
// released, and followed by a new constant; the second is kept.
void preserve_constants(logger::Log& log) {
  std::unordered_set<ValueId> constants;
  std::vector<std::pair<std::size_t, Event>> additions;  // Each with the index that it follows.
  for (std::size_t i = 0; i < log.trace.size(); ++i) {
    Event& event = log.trace[i];
    if (event.kind == Event::Kind::kConstant) constants.insert(event.value);
    if (event.kind == Event::Kind::kHandOver && constants.contains(event.value))
      event.kind = Event::Kind::kKeep;
    std::erase_if(event.results, [&](const engine::Result& result) {
      if (result.overwrites < 0 || !constants.contains(event.inputs[result.overwrites]))
        return false;
      additions.emplace_back(
          i, Event{.kind = Event::Kind::kRelease, .value = event.inputs[result.overwrites]});
      additions.emplace_back(
          i, Event{.kind = Event::Kind::kConstant, .value = result.id, .bytes = result.bytes});
      constants.insert(result.id);
      return true;
    });
  }
  if (additions.empty()) return;

  engine::Trace trace;
  trace.reserve(log.trace.size() + additions.size());
  auto addition = additions.begin();
  for (std::size_t i = 0; i < log.trace.size(); ++i) {
    trace.push_back(std::move(log.trace[i]));
    for (; addition != additions.end() && addition->first == i; ++addition)
      trace.push_back(addition->second);
  }
  log.trace = std::move(trace);
  for (logger::Annotation& annotation : log.annotations) {
    annotation.position +=
        std::ranges::partition_point(
            additions, [&](const auto& added) { return added.first < annotation.position; }) -
        additions.begin();
  }
}

}  // namespace

std::string_view Outcome::status() const {
  if (ok()) return "ok";
  return result.status == Status::kThrashed ? "thrashed" : "out_of_memory";
}

double Outcome::slowdown() const {
  if (result.base_cost == 0) return 1;
  return static_cast<double>(result.base_cost + result.lost_time()) /
         static_cast<double>(result.base_cost);
}

Workload::Workload(std::string name, logger::Log log) : name(std::move(name)), log(std::move(log)) {
  preserve_constants(this->log);
  for (const Event& event : this->log.trace) {
    if (event.kind != Event::Kind::kCall) continue;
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
  const engine::Bytes limit = budget.resolve(unlimited_peak);
  // The run itself could not see ahead.
  const bool is_the_recorded_run = policy == log.header.policy && limit == log.header.limit &&
                                   link == log.header.link && inexact != log.header.exact;
  const engine::SimulationOptions options{.limit = limit,
                                          .policy = engine::find_policy(policy).name,
                                          .max_slowdown = std::min(max_slowdown, ceiling),
                                          .probe = probe,
                                          .foresight = !is_the_recorded_run,
                                          .link = link};
  return {this, options.policy, budget, options.limit,
          inexact ? engine::simulate(engine::split_calls(log.trace, limit), options)
                  : engine::simulate(log.trace, options)};
}

Outcome Workload::find_lowest(std::string_view policy, double max_slowdown) const {
  const auto at = [&](engine::Bytes limit) {
    return simulate(Budget(std::to_string(limit)), policy, max_slowdown);
  };
  return at(engine::find_lowest_limit(unlimited_peak,
                                      [&](engine::Bytes limit) { return at(limit).ok(); }));
}

}  // namespace dtr::simulator
