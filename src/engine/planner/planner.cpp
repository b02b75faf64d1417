#include "engine/planner/planner.h"

#include <algorithm>
#include <utility>

#include "engine/contract.h"
#include "engine/planner/search.h"

namespace dtr::engine::planner {
namespace {

constexpr Nanos kTimePerWork = 4;
constexpr int kMaxStarts = 12;
constexpr int kMaxFruitlessRounds = 512;
// How many times the usual work may go into a limit at which plans are hard to find or to better.
constexpr std::int64_t kHardLimitFactor = 4;
// A search is rugged if one of its starts costs this part more than its best schedule.
constexpr Nanos kRuggedParts = 16;

std::int64_t work_for(const Step& step, Effort effort) {
  const std::int64_t moments = step.size();
  const std::int64_t full = std::min(60'000 * moments, 16'000'000 + 4'000 * moments);
  return effort == Effort::kFull ? full : std::min(2'500 * moments, full);
}

Plan to_plan(const Schedule& schedule) {
  const Step& step = schedule.step();
  Plan plan;
  Bytes held = 0;
  for (Index moment = 0; moment < step.size(); ++moment) {
    Bytes peak_before = held + step.moments[moment].fixed_peak;
    for (const Schedule::Run& run : schedule.batch(moment)) {
      const Position position{moment, run.op};
      const auto drop_if_done = [&](Index item) {
        if (step.items[item].producer != kNone && !schedule.is_held_after(item, position)) {
          plan.dropped.push_back(item);
        }
      };
      std::ranges::for_each(position.inputs(step), drop_if_done);
      std::ranges::for_each(step.outputs_of(run.op), drop_if_done);
      const Bytes peak = std::max(held + step.moments[moment].fixed + run.allocates,
                                  std::exchange(peak_before, 0));
      held += run.change;
      plan.actions.push_back({position, static_cast<Index>(plan.dropped.size()), peak});
      if (position.is_replay()) plan.cost += step.moments[run.op].cost;
    }
  }
  return plan;
}

int draw_focus(Search& search) { return 2 << search.draw(3); }

// Shrinks the plain step several times, in varied ways, and leaves the cheapest that fits.
// Stops at `enough` work if it has one, and else at `most`. Returns the cost of the dearest.
std::optional<Nanos> find_start(Schedule& schedule, Search& search, Bytes limit,
                                std::int64_t enough, std::int64_t most) {
  std::vector<Position> best;
  Nanos best_cost = kForever;
  std::optional<Nanos> worst_cost;
  for (int start = 0; start < kMaxStarts; ++start) {
    const bool found = worst_cost.has_value();
    if (best_cost == 0 || schedule.work() >= (found ? enough : most)) break;
    const Search::Bounds bounds{.work = found ? 2 * enough : most,
                                .stalls = 16,
                                .noise = start == 0 ? 0 : 0.3,
                                .focus = start % 4 < 2 ? 0 : draw_focus(search)};
    const Bytes margin = start % 2 == 0 ? 0 : limit / (32 << search.draw(3));
    if (margin > 0) search.shrink(limit - margin, {.work = bounds.work, .noise = bounds.noise});
    if (search.shrink(limit, bounds)) {
      search.relax(limit);
      worst_cost = std::max(worst_cost.value_or(0), schedule.cost());
      if (schedule.cost() < best_cost) {
        best = schedule.replays();
        best_cost = schedule.cost();
      }
    }
    schedule.undo(0);
  }
  for (const Position replay : best) schedule.insert(replay);
  return worst_cost;
}

void remove_if_possible(Schedule& schedule, Position replay) {
  if (schedule.contains(replay) && schedule.can_remove(replay)) schedule.remove(replay);
}

void remove_scattered(Schedule& schedule, Search& search) {
  const std::vector<Position> replays = schedule.replays();
  std::size_t count = 1 + search.draw(std::max<std::size_t>(replays.size() / 16, 3));
  while (count-- > 0) remove_if_possible(schedule, replays[search.draw(replays.size())]);
}

// Checkpoints can only move together with their neighbours, which scattered removals leave alone.
void remove_stretch(Schedule& schedule, Search& search) {
  const std::vector<Position> replays = schedule.replays();
  const std::size_t first = search.draw(replays.size());
  const std::size_t end = std::min(first + 1 + search.draw(replays.size()), replays.size());
  for (std::size_t i = end; i-- > first;) remove_if_possible(schedule, replays[i]);
}

// Takes the schedule away from its local optimum. REQUIRES: it has a replay.
void disturb(Schedule& schedule, Search& search, Bytes limit, const Search::Bounds& bounds) {
  DTR_REQUIRE(schedule.cost() > 0);
  const Bytes swing = limit / (8 << search.draw(5));
  switch (search.draw(5)) {
    case 0:
      return search.relax(limit + swing);
    case 1:
      search.shrink(limit - swing, bounds);
      return;
    case 2:
      return remove_scattered(schedule, search);
    default:
      return remove_stretch(schedule, search);
  }
}

void improve(Schedule& schedule, Search& search, Bytes limit, std::int64_t work) {
  int fruitless = 0;
  while (schedule.work() < work && schedule.cost() > 0 && fruitless < kMaxFruitlessRounds) {
    schedule.commit();
    const Nanos cost = schedule.cost();
    // A round that stalls or grows much dearer rarely wins, and its work buys several others.
    const Search::Bounds bounds{.work = work,
                                .cost = cost + cost / 4,
                                .noise = 0.5,
                                .focus = search.draw(4) == 0 ? 0 : draw_focus(search)};
    disturb(schedule, search, limit, bounds);
    const bool fits = search.shrink(limit, bounds);
    if (fits) search.relax(limit);
    if (!fits || schedule.cost() > cost) schedule.undo(0);
    fruitless = schedule.cost() < cost ? 0 : fruitless + 1;
  }
}

}  // namespace

Bytes largest_moment(const Step& step) {
  Bytes largest = 0;
  for (Index moment = 0; moment < step.size(); ++moment) {
    Bytes needed = step.moments[moment].fixed + step.moments[moment].allocates;
    for (const Index item : step.inputs_of(moment)) {
      if (!step.items[item].is_fixed(moment)) needed += step.items[item].bytes;
    }
    largest = std::max(largest, needed);
  }
  return largest;
}

std::optional<Plan> make_plan(const Step& step, Bytes limit, Effort effort) {
  if (largest_moment(step) > limit) return std::nullopt;
  Schedule schedule(step);
  Search search(schedule);
  const std::int64_t work = work_for(step, effort);
  const std::int64_t most = kHardLimitFactor * work;
  const std::int64_t enough = effort == Effort::kRough ? 0 : work / 3;
  const std::optional<Nanos> worst_cost = find_start(schedule, search, limit, enough, most);
  if (!worst_cost) return std::nullopt;
  if (effort == Effort::kRough) return to_plan(schedule);
  improve(schedule, search, limit, work);
  // Local optima that far apart suggest a better one still, and leave the result to luck.
  const bool is_rugged = *worst_cost - schedule.cost() > schedule.cost() / kRuggedParts;
  if (effort == Effort::kFull && is_rugged) improve(schedule, search, limit, most);
  return to_plan(schedule);
}

Nanos planning_time(const Step& step, Effort effort) {
  return kTimePerWork * work_for(step, effort);
}

}  // namespace dtr::engine::planner
