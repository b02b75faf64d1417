#pragma once

#include <CLI/CLI.hpp>
#include <optional>
#include <string>
#include <vector>

#include "simulator/workload.h"

namespace dtr::simulator {

// What the command line asks for.
struct Options {
  // The link to simulate, for a log that was recorded with this one. Throws std::invalid_argument.
  engine::Link link_for(const engine::Link& recorded) const;

  std::vector<std::string> logs;
  std::optional<Budget> budget;
  std::string policy = "auto";
  std::optional<std::vector<Budget>> budgets;
  std::vector<std::string> policies;
  double max_slowdown = kDefaultMaxSlowdown;
  double max_slowdown_of_lowest = kBudgetsMaxSlowdown;
  unsigned jobs = 1;
  bool progress = false;
  std::string format = "table";
  std::string output;

  // By default these are as the log was recorded.
  std::optional<std::string> offload;  // "none", "host" or "disk".
  std::optional<engine::Bytes> bandwidth;
  std::optional<engine::Bytes> offload_limit;
  std::optional<bool> inexact;
};

// Parsing with `app` then fills in the options. It checks them too, so that a mistake does not wait
// for a long log, and throws std::invalid_argument for those that CLI11 does not see.
void add_commands(CLI::App& app, Options& options);

}  // namespace dtr::simulator
