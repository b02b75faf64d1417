#pragma once

#include <string>
#include <string_view>

#include "engine/simulation.h"
#include "logger/log_reader.h"
#include "simulator/budget.h"

namespace dtr::simulator {

// Nobody trains this slowly, and a simulation's own time grows with its slowdown.
inline constexpr double kDefaultMaxSlowdown = 10;

// What a budget allows by default, and so what a lowest budget is held to.
inline constexpr double kBudgetsMaxSlowdown = 3;

struct Workload;

// One simulation: what was asked, and what came of it.
struct Outcome {
  const Workload* workload = nullptr;
  std::string_view policy;
  Budget budget;
  engine::Bytes limit = engine::kNoLimit;
  engine::SimulationResult result;

  bool ok() const { return result.status == engine::SimulationResult::Status::kOk; }
  std::string_view status() const;
  // Up to where the simulation stopped. 1 for a log that takes no time.
  double slowdown() const;
};

// A log, ready to be simulated from any number of threads.
struct Workload {
  Workload() = default;
  Workload(std::string name, logger::Log log);

  // Throws std::invalid_argument if there is no such policy.
  Outcome simulate(const Budget& budget, std::string_view policy, double max_slowdown,
                   engine::Probe* probe = nullptr) const;

  // The simulation at the lowest limit that completes.
  Outcome find_lowest(std::string_view policy, double max_slowdown) const;

  std::string name;
  logger::Log log;
  std::int64_t operators = 0;
  engine::Nanos base_cost = 0;
  engine::Bytes unlimited_peak = 0;
  engine::Link link;  // That simulations offload over.
  bool inexact = false;
};

}  // namespace dtr::simulator
