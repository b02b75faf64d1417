#include "engine/planner/best_plan.h"

#include <algorithm>

#include "engine/planner/offload_planner.h"
#include "engine/planner/tiled_step.h"

namespace dtr::engine::planner {
namespace {

// Makes a plan for the tiled step one for the original.
void add_tiling(Plan& plan, TiledStep tiled, const Step& original) {
  for (const Plan::Action& action : plan.actions) {
    const Nanos added =
        tiled.step.moments[action.position.op].cost - original.moments[action.position.op].cost;
    plan.tiling_cost += added;
    if (!action.position.is_replay()) plan.cost += added;
  }
  plan.ways = std::move(tiled.ways);
}

}  // namespace

std::optional<Plan> make_best_plan(const Step& step, Bytes limit, const Link& link, Effort effort) {
  std::optional<Plan> best = make_plan(step, limit, link, effort);
  if (best && best->cost == 0) return best;
  for (const Bytes size : sizes_to_tile(step, limit)) {
    TiledStep tiled(step, size);
    if (std::ranges::all_of(tiled.ways, [](Way way) { return way == Way::kWhole; })) continue;
    std::optional<Plan> plan = make_plan(tiled.step, limit, link, effort);
    if (!plan) continue;
    add_tiling(*plan, std::move(tiled), step);
    if (best && best->cost <= plan->cost) break;
    best = std::move(plan);
  }
  return best;
}

}  // namespace dtr::engine::planner
