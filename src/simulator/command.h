#pragma once

#include <ostream>

namespace dtr::simulator {

inline constexpr int kExitBudgetFailed = 1;
inline constexpr int kExitBadInput = 2;

struct Console {
  std::ostream& out;
  std::ostream& err;
  bool interactive = false;  // Whether `err` is a terminal.
};

// The `dtr` command. Returns its exit status.
int run_command(int argc, const char* const* argv, const Console& console);

}  // namespace dtr::simulator
