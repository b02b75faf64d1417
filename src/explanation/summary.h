// Sums an explanation up for people. The runtime's errors and the simulator's page both show these.
#pragma once

#include <dtr/explanation.h>

namespace dtr::explanation {

struct Line {
  std::string label;
  std::int64_t bytes = 0;
  std::string where;   // For a reason: the modules that it mostly arose in.
  std::string remedy;  // For a reason.
};

// Each has the largest first. Lines past `most` are summed up in one.
std::vector<Line> by_kind(const Explanation& explanation);
std::vector<Line> by_module(const Explanation& explanation, std::size_t most);
std::vector<Line> by_reason(const Explanation& explanation);
std::vector<Explanation::Recomputation> by_module(std::vector<Explanation::Recomputation> all,
                                                  std::size_t most);

std::string format(const Explanation& explanation);

}  // namespace dtr::explanation
