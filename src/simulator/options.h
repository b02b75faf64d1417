#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "simulator/console.h"
#include "simulator/offload_options.h"
#include "simulator/workload.h"

namespace dtr::simulator {

// The command line, not yet checked against budgets' forms, policies' names or files.
struct Options {
  std::string command;
  std::vector<std::string> logs;
  std::optional<std::string> budget;
  std::string policy = "auto";
  std::vector<std::string> budgets = {"90%", "80%", "70%", "60%", "50%",
                                      "40%", "30%", "20%", "10%"};
  std::vector<std::string> policies;
  bool has_own_budgets = false;
  double max_slowdown = kDefaultMaxSlowdown;
  double max_slowdown_of_lowest = kBudgetsMaxSlowdown;
  OffloadOptions offload;
  std::optional<bool> inexact;  // By default, as the log was recorded.
  unsigned jobs = 1;
  bool progress = false;
  std::string format = "table";
  std::string output;
};

// Returns an exit status instead if it printed help, the version or a usage error.
std::variant<Options, int> parse_options(int argc, const char* const* argv, const Console& console);

}  // namespace dtr::simulator
