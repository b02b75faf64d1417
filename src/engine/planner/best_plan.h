// Plans with all the means there are: replays, transfers and tiles.
#pragma once

#include <optional>

#include "engine/link.h"
#include "engine/planner/planner.h"

namespace dtr::engine::planner {

std::optional<Plan> make_best_plan(const Step& step, Bytes limit, const Link& link, Effort effort);

}  // namespace dtr::engine::planner
