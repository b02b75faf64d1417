#include "engine/planner/known_step.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <utility>

#include "engine/contract.h"

namespace dtr::engine::planner {
namespace {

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
// A plan hides more than that of the waits for transfers.
constexpr Nanos kFirstPlanPartsOfWait = 2;
// The first search for transfers saves so many times what a plan without them does.
constexpr Nanos kGainOfLink = 4;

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

}  // namespace

bool is_near_limit(Bytes a, Bytes b) {
  constexpr Bytes kNearParts = 16;
  return std::abs(a - b) <= b / kNearParts;
}

// A step that is larger than its plan has to find further victims by itself.
double misfit_of_scale(double scale) { return scale <= 1 ? 1 - scale : 2 * (scale - 1); }

void KnownStep::adjust_limit(Bytes limit) {
  DTR_REQUIRE(is_near_limit(limit_, limit));
  if (std::exchange(limit_, limit) == limit) return;
  online_cost_ = last_cost_ = kForever;
  effort_.reset();
  trial_.reset();
  has_overrun_ = plan_.has_value();
  drifting_steps_ = 0;
}

void KnownStep::inherit_from(KnownStep& alike) {
  sightings_ = alike.sightings_;
  if (!alike.runs_under(limit_, link_)) return;
  credit_ = std::exchange(alike.credit_, 0);
  has_tried_link_ = alike.has_tried_link_;
  has_failed_trial_ = alike.has_failed_trial_;
  has_tried_in_vain_ = alike.effort_ ? alike.useful_plan() == nullptr : alike.has_tried_in_vain_;
}

void KnownStep::count_sighting(const Outcome& outcome) {
  sightings_ = std::min(sightings_ + 1, 2);
  last_cost_ = outcome.lost_time;
  has_only_followed_ = false;
}

// Decides whether the step should be planned again, and adds what that would have saved.
void KnownStep::review(const Step& step, const Outcome& outcome) {
  count_sighting(outcome);
  const Nanos cost = outcome.lost_time;
  const Nanos recomputing = cost - outcome.wait;
  const bool followed = plan_ && outcome.completed_plan == id_;
  // Waits say little of a plan: they depend on what its first step finds in memory, and on holes.
  const Nanos overrun = followed ? recomputing - (price(*plan_, step) - plan_->wait) : 0;
  // A second overrun has a cause that no plan can see, such as a fragmented device.
  const bool overran = overrun > cost / kFreshPlanParts && !has_overrun_;
  drifting_steps_ = has_same_costs(step_, step) ? 0 : drifting_steps_ + 1;
  const bool drifted = effort_ && drifting_steps_ >= patience_;
  if (drifted) patience_ = std::min(patience_ * kPatienceFactor, kMostPatience);
  if (!effort_ || drifted || overran) {
    if (online_cost_ != kForever) {
      const double scale = total_cost(step) / total_cost(step_);
      online_cost_ = std::llround(scale * static_cast<double>(online_cost_));
    }
    step_ = step;
    effort_.reset();
    has_overrun_ = has_overrun_ || overran;
    drifting_steps_ = 0;
  }
  if (!outcome.had_plan) online_cost_ = cost;
  if (awaits_link()) {
    credit_ += recomputing / kFirstPlanParts + outcome.wait / kFirstPlanPartsOfWait;
  } else if (!effort_ && useful_plan() == nullptr) {
    credit_ += cost / (has_tried_in_vain_ ? kFullPlanParts : kFirstPlanParts);
  } else if (!effort_) {
    credit_ += std::max(overrun, cost / kFreshPlanParts);
  } else if (effort_ == Effort::kQuick) {
    credit_ += cost / kFullPlanParts;
  }
}

// Adds what a plan of its own would have saved. That is little if it is near the guide's size, and
// of no use if it never comes again.
void KnownStep::review_guided(const Step& step, const Outcome& outcome, const KnownStep& guide) {
  if (effort_) return review(step, outcome);
  constexpr double kToleratedMisfit = 0.1;
  const Nanos cost = outcome.lost_time;
  const double misfit =
      misfit_of_scale(scale_of(step.moments.back().made, guide.step_.moments.back().made));
  const double share = std::min(misfit - kToleratedMisfit, 1.0 / kFirstPlanParts) / 2;
  // Only a step that has lost twice what the plan said shows that the plan does not suit it.
  const Nanos overrun = guide.plan_ ? cost / 2 - guide.plan_->cost : 0;
  has_tried_link_ = guide.has_tried_link_;
  const bool has_repeated = last_cost_ != kForever;
  const Nanos least = awaits_link()  ? cost / kFirstPlanParts
                      : has_repeated ? cost / kFreshPlanParts
                                     : 0;
  credit_ += std::max(
      {least, overrun / kFirstPlanParts, static_cast<Nanos>(share * static_cast<double>(cost))});
  if (has_repeated) step_ = step;
  count_sighting(outcome);
  has_only_followed_ = !has_repeated;
}

// Offloading must never make a step slower, whatever its plan has promised.
void KnownStep::review_as_guide(const Step& step, const Outcome& outcome) {
  if (!trial_ || step.moments.back().made > step_.moments.back().made) return;
  if (!std::exchange(trial_->has_run_once, true)) return;
  if (outcome.lost_time - outcome.lost_time / kFreshPlanParts > trial_->old_cost) {
    plan_ = std::move(trial_->old_plan);
    has_failed_trial_ = true;
  }
  trial_.reset();
}

// It is due even after one sighting, as a step that waits for its transfers loses so much.
bool KnownStep::is_link_due() const {
  return credit_ >= planning_time(step_, link_, Effort::kQuick) / (gets_advance_ ? kGainOfLink : 1);
}

bool KnownStep::should_plan() const {
  if (effort_ == Effort::kFull || online_cost_ == 0) return false;
  if (!thrifty_) return !has_only_followed_;
  if (awaits_link() && is_link_due()) return true;
  // Until then, a plan without transfers comes as early as it would with no link.
  if (sightings_ < 2 || (awaits_link() && effort_)) return false;
  return credit_ >= planning_time(step_, awaits_link() ? Link() : link_, next_effort());
}

void KnownStep::plan() {
  const bool is_too_early_for_link = thrifty_ && awaits_link() && !is_link_due();
  const Effort effort = next_effort();
  effort_ = effort;
  if (!is_too_early_for_link) {
    credit_ = 0;
    has_tried_link_ = link_.is_open();
  }
  std::optional<Plan> fresh = make_best_plan(
      step_, limit_, is_too_early_for_link || has_failed_trial_ ? Link() : link_, effort);
  if (plan_) plan_->cost = price(*plan_, step_);
  // The search can fail near the lowest limit, where a step thrashes without its old plan.
  if (!fresh) return;
  // A quick plan for new costs is often worse than the full one that we have.
  if (plan_ && plan_->cost < fresh->cost && !has_overrun_) return;
  trial_.reset();
  if (!fresh->transfers.empty()) {
    trial_ = {std::move(plan_), last_cost_, step_.offloadables.empty()};
  }
  plan_ = std::move(fresh);
}

Effort KnownStep::next_effort() const {
  return thrifty_ && (!effort_ || awaits_link()) ? Effort::kQuick : Effort::kFull;
}

}  // namespace dtr::engine::planner
