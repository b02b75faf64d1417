// Chooses how much a plan offloads, by trying a few amounts. See Note [Plans that offload].
#pragma once

#include <optional>

#include "engine/link.h"
#include "engine/planner/planner.h"

namespace dtr::engine::planner {

// As their namesakes without a link. The plan offloads only if that costs less.
std::optional<Plan> make_plan(const Step& step, Bytes limit, const Link& link, Effort effort);
Nanos planning_time(const Step& step, const Link& link, Effort effort);

}  // namespace dtr::engine::planner
