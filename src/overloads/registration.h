// Puts our kernel on every operator, also on those that are defined later.
#pragma once

#include <string>
#include <string_view>

namespace dtr::overloads {

// Registers whatever is still missing. It is cheap when nothing is, unless `thorough`, which also
// looks for backend kernels that have been added to composite operators.
void register_overloads(bool thorough = false);

// For our kernels: false once the last lingering scope has ended. This thread's operators then stop
// coming to them.
bool is_needed();

// Covers all overloads of "namespace::name". Throws std::invalid_argument if there is none, or if
// the operator is known not to be replayable.
void allow_replay(const std::string& name);

// Why the results of "namespace::name.overload" can or cannot be evicted, in a few words.
std::string_view describe_operator(const std::string& name);

}  // namespace dtr::overloads
