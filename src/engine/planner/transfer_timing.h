#pragma once

#include <optional>

#include "engine/planner/fetching_step.h"
#include "engine/planner/planner.h"

namespace dtr::engine::planner {

// Turns a plan for `fetching` into one for `original`. Stores begin as soon as their bytes are
// final, and fetches as early as they must, as far as the limit has room for them. Nothing if the
// link cannot hold what would be stored.
std::optional<Plan> time_transfers(const Plan& plan, const FetchingStep& fetching,
                                   const Step& original, Bytes limit, const Link& link);

}  // namespace dtr::engine::planner
