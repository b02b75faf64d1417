// Plans with all the means there are: replays, transfers and tiles.
#pragma once

#include <optional>

#include "engine/link.h"
#include "engine/planner/planner.h"

namespace dtr::engine::planner {

// The plan offloads or tiles only if that costs less.
std::optional<Plan> make_best_plan(const Step& step, Bytes limit, const Link& link, Effort effort);
// About how long that takes, without the searches with tiles.
Nanos planning_time(const Step& step, const Link& link, Effort effort);

}  // namespace dtr::engine::planner
