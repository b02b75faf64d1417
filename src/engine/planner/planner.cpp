#include "engine/planner/planner.h"

#include <algorithm>

#include "engine/planner/search.h"

namespace dtr::engine::planner {
namespace {

constexpr Nanos kTimePerWork = 4;
constexpr int kMaxStarts = 12;
constexpr int kMaxFruitlessRounds = 256;

std::int64_t work_for(const Step& step, Effort effort) {
  const std::int64_t moments = step.size();
  const std::int64_t full = std::min(60'000 * moments, 16'000'000 + 4'000 * moments);
  return effort == Effort::kFull ? full : std::min(2'500 * moments, full);
}

Plan to_plan(const Schedule& schedule) {
  const Step& step = schedule.step();
  Plan plan;
  for (Index moment = 0; moment < step.size(); ++moment) {
    for (const Schedule::Run& run : schedule.batch(moment)) {
      const Position position{moment, run.op};
      const auto drop_if_done = [&](Index item) {
        if (!schedule.is_held_after(item, position)) plan.dropped.push_back(item);
      };
      std::ranges::for_each(step.inputs_of(run.op), drop_if_done);
      std::ranges::for_each(step.outputs_of(run.op), drop_if_done);
      plan.actions.push_back({position, static_cast<Index>(plan.dropped.size())});
      if (position.is_replay()) plan.cost += step.moments[run.op].cost;
    }
  }
  return plan;
}

bool has_moment_beyond(const Step& step, Bytes limit) {
  for (Index moment = 0; moment < step.size(); ++moment) {
    Bytes needed = step.moments[moment].fixed + step.moments[moment].allocates;
    for (const Index item : step.inputs_of(moment)) {
      if (!step.items[item].is_fixed(moment)) needed += step.items[item].bytes;
    }
    if (needed > limit) return true;
  }
  return false;
}

// Shrinks the plain step several times, in varied ways, and leaves the cheapest that fits.
// Stops at `enough` work if it has one, and else at `most`.
bool find_start(Schedule& schedule, Search& search, Bytes limit, std::int64_t enough,
                std::int64_t most) {
  std::vector<Position> best;
  Nanos best_cost = kForever;
  for (int start = 0; start < kMaxStarts; ++start) {
    const bool found = best_cost != kForever;
    if (best_cost == 0 || schedule.work() >= (found ? enough : most)) break;
    const Search::Bounds bounds{
        .work = found ? 2 * enough : most, .stalls = 16, .noise = start == 0 ? 0 : 0.3};
    const Bytes margin = start % 2 == 0 ? 0 : limit / (32 << search.draw(3));
    if (margin > 0) search.shrink(limit - margin, {.work = bounds.work, .noise = bounds.noise});
    if (search.shrink(limit, bounds)) {
      search.relax(limit);
      if (schedule.cost() < best_cost) {
        best = schedule.replays();
        best_cost = schedule.cost();
      }
    }
    schedule.undo(0);
  }
  for (const Position replay : best) schedule.insert(replay);
  return best_cost != kForever;
}

// Takes the schedule away from its local optimum, in one of three ways.
void disturb(Schedule& schedule, Search& search, Bytes limit, const Search::Bounds& bounds) {
  const Bytes swing = limit / (8 << search.draw(5));
  switch (search.draw(3)) {
    case 0:
      return search.relax(limit + swing);
    case 1:
      search.shrink(limit - swing, bounds);
      return;
    default:
      const std::vector<Position> replays = schedule.replays();
      std::size_t count = 1 + search.draw(std::max<std::size_t>(replays.size() / 16, 3));
      while (count-- > 0) {
        const Position replay = replays[search.draw(replays.size())];
        if (schedule.contains(replay) && schedule.can_remove(replay)) schedule.remove(replay);
      }
  }
}

void improve(Schedule& schedule, Search& search, Bytes limit, std::int64_t work) {
  int fruitless = 0;
  while (schedule.work() < work && schedule.cost() > 0 && fruitless < kMaxFruitlessRounds) {
    schedule.commit();
    const Nanos cost = schedule.cost();
    const Search::Bounds bounds{.work = work, .cost = 2 * cost, .stalls = 2, .noise = 0.5};
    disturb(schedule, search, limit, bounds);
    const bool fits = search.shrink(limit, bounds);
    if (fits) search.relax(limit);
    if (!fits || schedule.cost() > cost) schedule.undo(0);
    fruitless = schedule.cost() < cost ? 0 : fruitless + 1;
  }
}

}  // namespace

std::optional<Plan> make_plan(const Step& step, Bytes limit, Effort effort) {
  if (has_moment_beyond(step, limit)) return std::nullopt;
  Schedule schedule(step);
  Search search(schedule);
  const std::int64_t work = work_for(step, effort);
  if (!find_start(schedule, search, limit, work / 3, 4 * work)) return std::nullopt;
  improve(schedule, search, limit, work);
  return to_plan(schedule);
}

Nanos planning_time(const Step& step, Effort effort) {
  return kTimePerWork * work_for(step, effort);
}

}  // namespace dtr::engine::planner
