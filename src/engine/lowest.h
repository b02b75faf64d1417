#pragma once

#include <functional>

#include "engine/types.h"

namespace dtr::engine {

// The lowest limit at which a trace `completes`, to within a quarter of a percent. Success does not
// quite rise with the limit, so the answer is one that also completes with a little more.
// REQUIRES: it completes at `peak`.
Bytes find_lowest_limit(Bytes peak, const std::function<bool(Bytes)>& completes);

}  // namespace dtr::engine
