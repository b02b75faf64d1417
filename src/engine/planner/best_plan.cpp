#include "engine/planner/best_plan.h"

#include <algorithm>
#include <list>

#include "engine/planner/tiled_step.h"
#include "engine/planner/transfer_timing.h"

namespace dtr::engine::planner {
namespace {

constexpr double kLowestPrice = 1.0 / 64;
constexpr Nanos kHiddenWaitParts = 16;
// Even a hidden transfer takes a little from the step: it needs the memory's bandwidth, or a core.
constexpr Nanos kTollParts = 32;
constexpr int kUsualAttempts = 10;  // Of an OffloadSearch.

// Makes a plan for the tiled step one for the original.
Plan add_tiling(Plan plan, const TiledStep& tiled, const Step& original) {
  for (const Plan::Action& action : plan.actions) {
    const Index op = action.position.op;
    const Nanos added = tiled.step.moments[op].cost - original.moments[op].cost;
    plan.tiling_cost += added;
    // The plan's cost has what tiles add to its replays, but not to the first runs.
    if (!action.position.is_replay()) plan.cost += added;
  }
  plan.ways = tiled.ways;
  return plan;
}

// The step with ever more of its results born evicted.
std::list<TiledStep> find_tilings(const Step& step, Bytes limit) {
  std::list<TiledStep> tilings;
  for (const Bytes size : sizes_to_tile(step, limit)) {
    const auto is_whole = [](Way way) { return way == Way::kWhole; };
    if (std::ranges::all_of(tilings.emplace_back(step, size).ways, is_whole)) tilings.pop_back();
  }
  return tilings;
}

// `best` is the plan without tiles, if there is one.
std::optional<Plan> improve_by_tiles(std::optional<Plan> best, const Step& step,
                                     const std::list<TiledStep>& tilings, Bytes limit,
                                     Effort effort) {
  for (const TiledStep& tiled : tilings) {
    std::optional<Plan> plan = make_plan(tiled.step, limit, effort);
    if (!plan) continue;
    plan = add_tiling(std::move(*plan), tiled, step);
    if (best && best->cost <= plan->cost) break;
    best = std::move(plan);
  }
  return best;
}

// Chooses how much a plan offloads, by trying a few amounts, with one way of tiling or none.
// See Note [Plans that offload].
class OffloadSearch {
 public:
  // Makes a first attempt. `tiled` may be null. Both steps must last as long as the search.
  OffloadSearch(const Step& original, const TiledStep* tiled, Bytes limit, const Link& link)
      : original_(original), tiled_(tiled), step_(tiled != nullptr ? tiled->step : original),
        limit_(limit), link_(link),
        spare_(limit - largest_moment(FetchingStep(step_, link, {}).step)) {
    if (spare_ < 0) return;
    best_.choice.staying_bytes = largest_moment(step_) <= limit ? kNoLimit : spare_ / 8 * 4;
    if (consider(best_)) return;
    // The limit is so tight that nothing can be spared.
    if (!step_.offloadables.empty()) consider({});
    if (!plan_) consider({.headroom = 0});
  }

  // Improves one thing at a time, as they hardly depend on each other.
  void refine(Effort effort) {
    if (spare_ < 0) return;
    find_price(effort);
    if (!step_.offloadables.empty()) find_staying_bytes();
    if (!consider_headroom(1.0 / 2)) consider_headroom(1.0 / 32);
    if (plan_ && effort == Effort::kFull) consider(best_, effort);
  }

  // The best so far, for the original step. Empty if no attempt has fitted.
  std::optional<Plan> plan() const {
    return plan_ && tiled_ != nullptr ? add_tiling(*plan_, *tiled_, original_) : plan_;
  }

  // Of that plan, with the toll of its transfers.
  Nanos cost() const {
    if (!plan_ || tiled_ == nullptr) return cost_;
    return cost_ + add_tiling(*plan_, *tiled_, original_).cost - plan_->cost;
  }

 private:
  struct Attempt {
    OffloadChoice choice;
    // The share of the spare memory that replays leave free, for fetching ahead and for stores.
    double headroom = 1.0 / 8;
  };

  // Lower prices pay until the step begins to wait, so the best lies near that edge.
  void find_price(Effort effort) {
    const auto is_hidden = [&] { return last_wait_ <= cost_ / kHiddenWaitParts; };
    if (!is_hidden()) {
      if (consider_price(0.25)) return;
      if (effort == Effort::kFull || last_wait_ < cost_ / 2) consider_price(4);
      consider_price(32);
      return;
    }
    double hidden = 1;
    while (hidden > kLowestPrice) {
      consider_price(hidden / 2);
      if (!is_hidden()) break;
      hidden /= 2;
    }
    double waiting = hidden / 2;
    const int bisections = effort == Effort::kFull ? 6 : 3;
    for (int round = 0; round < bisections && hidden > kLowestPrice; ++round) {
      const double middle = (hidden + waiting) / 2;
      consider_price(middle);
      (is_hidden() ? hidden : waiting) = middle;
    }
  }

  void find_staying_bytes() {
    consider_staying(4);
    if (consider_staying(6)) {
      consider_staying(7);
    } else {
      consider_staying(0);
    }
  }

  bool consider_price(double price) {
    Attempt attempt = best_;
    attempt.choice.price = price;
    return consider(attempt);
  }

  bool consider_staying(Bytes eighths_of_spare) {
    Attempt attempt = best_;
    attempt.choice.staying_bytes = spare_ / 8 * eighths_of_spare;
    return attempt.choice.staying_bytes != best_.choice.staying_bytes && consider(attempt);
  }

  bool consider_headroom(double headroom) {
    Attempt attempt = best_;
    attempt.headroom = headroom;
    return consider(attempt);
  }

  // Returns whether it is the best so far.
  bool consider(const Attempt& attempt, Effort effort = Effort::kRough) {
    const FetchingStep fetching(step_, link_, attempt.choice);
    const auto spare = static_cast<double>(limit_ - largest_moment(fetching.step));
    const Bytes target = limit_ - static_cast<Bytes>(std::max(spare, 0.0) * attempt.headroom);
    std::optional<Plan> plan = make_plan(fetching.step, target, effort);
    if (plan) plan = time_transfers(*plan, fetching, step_, limit_, link_);
    last_wait_ = plan ? plan->wait : kForever;
    if (!plan) return false;
    Nanos cost = plan->cost;
    for (const Plan::Transfer& transfer : plan->transfers) {
      cost += link_.time(step_.items[transfer.item].bytes) / kTollParts;
    }
    if (cost >= cost_) return false;
    best_ = attempt;
    cost_ = cost;
    plan_ = std::move(plan);
    return true;
  }

  const Step& original_;
  const TiledStep* tiled_;
  const Step& step_;
  Bytes limit_;
  Link link_;
  Bytes spare_;  // What the limit leaves at the tightest moment, if all constants leave.
  Attempt best_;
  std::optional<Plan> plan_;
  Nanos cost_ = kForever;
  Nanos last_wait_ = 0;  // Of the last attempt.
};

}  // namespace

std::optional<Plan> make_best_plan(const Step& step, Bytes limit, const Link& link, Effort effort) {
  std::optional<Plan> recomputing = make_plan(step, limit, effort);
  if (recomputing && recomputing->cost == 0) return recomputing;
  const std::list<TiledStep> tilings = find_tilings(step, limit);
  recomputing = improve_by_tiles(std::move(recomputing), step, tilings, limit, effort);
  if (!link.is_open() || (recomputing && recomputing->cost == 0)) return recomputing;

  std::list<OffloadSearch> searches;
  searches.emplace_back(step, nullptr, limit, link);
  for (const TiledStep& tiled : tilings) searches.emplace_back(step, &tiled, limit, link);
  // The best at first mostly stays so, and refining takes most of the time.
  const OffloadSearch& favourite = *std::ranges::min_element(searches, {}, &OffloadSearch::cost);
  for (OffloadSearch& search : searches) {
    if (effort == Effort::kFull || &search == &favourite) search.refine(effort);
  }
  const OffloadSearch& best = *std::ranges::min_element(searches, {}, &OffloadSearch::cost);
  // Real steps keep to a plan's replays more closely than to its transfers.
  constexpr Nanos kLeastGainParts = 16;
  const Nanos margin =
      recomputing && effort != Effort::kFull ? recomputing->cost / kLeastGainParts : 0;
  return recomputing && recomputing->cost - margin <= best.cost() ? recomputing : best.plan();
}

Nanos planning_time(const Step& step, const Link& link, Effort effort) {
  if (!link.is_open()) return planning_time(step, effort);
  return 2 * planning_time(step, effort) + kUsualAttempts * planning_time(step, Effort::kRough);
}

}  // namespace dtr::engine::planner
