#include "engine/planner/known_steps.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <utility>

namespace dtr::engine::planner {
namespace {

constexpr std::size_t kMaxSteps = 8;
// Steps of one structure are the same step if their fixed memory is within this part of the limit.
constexpr Bytes kMemoryParts = 128;
// Costs have drifted once the operators' shares of the step differ by this much in all. If the
// whole machine gets slower, the best plan stays the same.
constexpr double kLeastDrift = 0.125;
// Each plan that is made for a drift waits so many times longer for the next, as noise never ends.
constexpr int kPatienceFactor = 4;
constexpr int kMostPatience = 512;
// The part of a step's recomputation that planning is expected to save: over online, over a plan
// for costs or memory that have drifted, and over a quick plan.
constexpr Nanos kFirstPlanParts = 8;
constexpr Nanos kFreshPlanParts = 32;
constexpr Nanos kFullPlanParts = 128;
// Only a plan can hide transfers.
constexpr Nanos kFirstOffloadingPlanParts = 2;

bool is_close(Bytes a, Bytes b, Bytes limit) { return std::abs(a - b) <= limit / kMemoryParts; }

bool has_same_structure(const Step& a, const Step& b) {
  return a.size() == b.size() && a.moments.back().hash == b.moments.back().hash;
}

bool has_same_memory(const Step& a, const Step& b, Bytes limit) {
  return std::ranges::equal(a.moments, b.moments, [&](const Moment& x, const Moment& y) {
    return is_close(x.fixed + x.allocates, y.fixed + y.allocates, limit);
  });
}

double total_cost(const Step& step) {
  Nanos total = 1;
  for (const Moment& moment : step.moments) total += moment.cost;
  return static_cast<double>(total);
}

bool has_same_costs(const Step& a, const Step& b) {
  const double total_a = total_cost(a);
  const double total_b = total_cost(b);
  double difference = 0;
  for (Index i = 0; i < a.size(); ++i) {
    difference += std::abs(static_cast<double>(a.moments[i].cost) / total_a -
                           static_cast<double>(b.moments[i].cost) / total_b);
  }
  return difference <= kLeastDrift;
}

// What the plan adds at this step's costs.
Nanos price(const Plan& plan, const Step& step) {
  Nanos cost = plan.wait + plan.tiling_cost;
  for (const Plan::Action& action : plan.actions) {
    if (action.position.is_replay()) cost += step.moments[action.position.op].cost;
  }
  return cost;
}

void set_limit(KnownStep& known, Bytes limit, const Link& link) {
  if (known.limit == limit && known.link == link) return;
  known.limit = limit;
  known.link = link;
  known.online_cost = kForever;
  known.credit = 0;
  known.effort.reset();
  known.plan.reset();
  known.has_overrun = false;
  known.drifting_steps = 0;
}

}  // namespace

void KnownSteps::learn(const Step& step, const Outcome& outcome) {
  // Without pressure there is nothing to save, and then not even a copy is worth its time.
  if (thrifty_ && !outcome.evicted) return;

  KnownStep* previous = steps_.empty() ? nullptr : &steps_.front();
  const auto alike = [&](const KnownStep& known) { return has_same_structure(known.step, step); };
  const auto same = std::ranges::find_if(steps_, [&](const KnownStep& known) {
    return alike(known) && has_same_memory(known.step, step, outcome.limit);
  });
  if (same != steps_.end()) {
    steps_.splice(steps_.begin(), steps_, same);
  } else {
    // Optimizer state that appears after the first step does not make the second a stranger.
    const auto found = std::ranges::find_if(steps_, alike);
    const bool inherits = found != steps_.end() && found->limit == outcome.limit;
    const int sightings = inherits ? found->sightings : 0;
    const Nanos credit = inherits ? std::exchange(found->credit, 0) : 0;
    KnownStep& added = add(step);
    added.limit = outcome.limit;
    added.link = outcome.link;
    added.sightings = sightings;
    added.credit = credit;
  }
  KnownStep& known = steps_.front();
  if (previous != nullptr) previous->successor = known.id;
  set_limit(known, outcome.limit, outcome.link);
  known.sightings = std::min(known.sightings + 1, 2);
  review_plan(known, step, outcome);
}

// Decides whether the step should be planned again, and adds what that would have saved.
void KnownSteps::review_plan(KnownStep& known, const Step& step, const Outcome& outcome) {
  const Nanos cost = outcome.lost_time;
  const bool followed = known.plan && outcome.completed_plan == known.id;
  const Nanos overrun = followed ? cost - price(*known.plan, step) : 0;
  // A second overrun has a cause that no plan can see, such as a fragmented device.
  const bool overran = overrun > cost / kFreshPlanParts && !known.has_overrun;
  known.drifting_steps = has_same_costs(known.step, step) ? 0 : known.drifting_steps + 1;
  const bool drifted = known.effort && known.drifting_steps >= known.patience;
  if (drifted) known.patience = std::min(known.patience * kPatienceFactor, kMostPatience);
  if (!known.effort || drifted || overran) {
    if (known.online_cost != kForever) {
      const double scale = total_cost(step) / total_cost(known.step);
      known.online_cost = std::llround(scale * static_cast<double>(known.online_cost));
    }
    known.step = step;
    known.effort.reset();
    known.has_overrun = known.has_overrun || overran;
    known.drifting_steps = 0;
  }
  if (!outcome.began_with_plan) known.online_cost = cost;
  if (known.effort == Effort::kQuick) {
    known.credit += cost / kFullPlanParts;
  } else if (!known.effort) {
    const Nanos parts = known.link.is_open() ? kFirstOffloadingPlanParts : kFirstPlanParts;
    known.credit +=
        known.has_useful_plan() ? std::max(overrun, cost / kFreshPlanParts) : cost / parts;
  }
}

KnownStep* KnownSteps::predict(std::uint64_t signature, Bytes untracked, Bytes limit,
                               const Link& link) {
  KnownStep* best = nullptr;
  int best_rank = 0;
  for (KnownStep& known : steps_) {
    if (known.step.moments.front().signature != signature) continue;
    const bool close = is_close(known.step.first_untracked, untracked, limit);
    const int rank = !close ? 1 : known.id != steps_.front().successor ? 2 : 3;
    if (rank > best_rank) {
      best = &known;
      best_rank = rank;
    }
  }
  if (best_rank == 1) {
    if (thrifty_) return nullptr;
    // Take it that whatever appeared or went since then does so for the whole step.
    Step shifted = best->step;
    const Bytes shift = untracked - std::exchange(shifted.first_untracked, untracked);
    for (Moment& moment : shifted.moments) {
      moment.fixed += shift;
      moment.fixed_peak += shift;
    }
    best = &add(shifted);
  }
  if (best != nullptr) set_limit(*best, limit, link);
  return best;
}

bool KnownSteps::should_plan(const KnownStep& known) const {
  if (known.effort == Effort::kFull || known.online_cost == 0) return false;
  return !thrifty_ || (known.sightings > 1 &&
                       known.credit >= planning_time(known.step, known.link, next_effort(known)));
}

void KnownSteps::plan(KnownStep& known) const {
  known.effort = next_effort(known);
  known.credit = 0;
  std::optional<Plan> fresh = make_best_plan(known.step, known.limit, known.link, *known.effort);
  // A quick plan for new costs is often worse than the full one that we have.
  if (known.plan) known.plan->cost = price(*known.plan, known.step);
  const bool old_is_better = fresh && known.plan && known.plan->cost < fresh->cost;
  if (!old_is_better || known.has_overrun) known.plan = std::move(fresh);
}

KnownStep& KnownSteps::add(const Step& step) {
  if (steps_.size() == kMaxSteps) steps_.pop_back();
  return steps_.emplace_front(KnownStep{.id = ++last_id_, .step = step});
}

Effort KnownSteps::next_effort(const KnownStep& known) const {
  return thrifty_ && !known.effort ? Effort::kQuick : Effort::kFull;
}

}  // namespace dtr::engine::planner
