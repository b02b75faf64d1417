#include "engine/planner/known_steps.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <utility>

namespace dtr::engine::planner {
namespace {

constexpr std::size_t kMostSteps = 12;
constexpr std::size_t kMostPlans = 8;
// A plan guides steps of so many times its own size. A larger one has to evict more by itself.
constexpr double kLeastScale = 0.7;
constexpr double kMostScale = 1.125;
// A step that is this near to its guide's size has little to gain from a plan of its own.
constexpr double kToleratedMisfit = 0.1;
constexpr Bytes kNearParts = 16;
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
// A plan hides more than that of the waits for transfers.
constexpr Nanos kFirstPlanPartsOfWait = 2;
// The first search for transfers saves so many times what a plan without them does.
constexpr Nanos kGainOfLink = 4;

bool is_close(Bytes a, Bytes b, Bytes limit) { return std::abs(a - b) <= limit / kMemoryParts; }

bool has_same_structure(const Step& a, const Step& b) {
  return a.size() == b.size() && a.moments.back().hash == b.moments.back().hash;
}

bool has_same_memory(const Step& a, const Step& b, Bytes limit) {
  return std::ranges::equal(a.moments, b.moments, [&](const Moment& x, const Moment& y) {
    return x.made == y.made && is_close(x.fixed + x.allocates, y.fixed + y.allocates, limit);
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
  if (known.link != link || !is_near_limit(known.limit, limit)) {
    known.plan.reset();
    known.has_tried_link = known.has_failed_trial = false;
  }
  known.trial.reset();
  known.last_cost = kForever;
  known.has_overrun = known.plan.has_value();
  known.limit = limit;
  known.link = link;
  known.online_cost = kForever;
  known.credit = 0;
  known.effort.reset();
  known.drifting_steps = 0;
}

bool awaits_link(const KnownStep& known) { return known.link.is_open() && !known.has_tried_link; }

// It is due even after one sighting, as a step that waits for its transfers loses so much.
bool is_link_due(const KnownStep& known) {
  return kGainOfLink * known.credit >= planning_time(known.step, known.link, Effort::kQuick);
}

double scale_of(Bytes made, Bytes guides) {
  return static_cast<double>(made + 1) / static_cast<double>(guides + 1);
}

double misfit_of_scale(double scale) { return scale <= 1 ? 1 - scale : 2 * (scale - 1); }

}  // namespace

bool is_near_limit(Bytes a, Bytes b) { return std::abs(a - b) <= b / kNearParts; }

void KnownSteps::learn(const Step& step, const Outcome& outcome) {
  // Without pressure there is nothing to save, and then not even a copy is worth its time.
  if (thrifty_ && !outcome.evicted) return;
  ++learned_steps_;
  for (KnownStep& known : steps_) {
    if (known.id == outcome.completed_plan) known.last_use = learned_steps_;
  }
  const std::uint64_t previous = steps_.empty() ? 0 : steps_.front().id;
  const std::uint64_t newest = last_id_;
  KnownStep& known = find_or_add(step, outcome);
  for (KnownStep& other : steps_) {
    if (other.id == previous) other.successor = known.id;
  }
  set_limit(known, outcome.limit, outcome.link);
  known.sightings = std::min(known.sightings + 1, 2);
  known.last_use = learned_steps_;
  // Adding a step may have dropped the guide.
  const auto guide = std::ranges::find(steps_, outcome.completed_plan, &KnownStep::id);
  if (guide != steps_.end() && &*guide != &known && !known.effort) {
    known.step = step;
    known.has_tried_link = guide->has_tried_link;
    review_guide(known, *guide, /*has_repeated=*/known.id <= newest, outcome.lost_time);
  } else {
    review_plan(known, step, outcome);
  }
  known.last_cost = outcome.lost_time;
  if (guide != steps_.end()) review_trial(*guide, step, outcome.lost_time);
}

KnownStep& KnownSteps::find_or_add(const Step& step, const Outcome& outcome) {
  const auto alike = [&](const KnownStep& known) { return has_same_structure(known.step, step); };
  const auto same = std::ranges::find_if(steps_, [&](const KnownStep& known) {
    return alike(known) && has_same_memory(known.step, step, outcome.limit);
  });
  if (same != steps_.end()) {
    steps_.splice(steps_.begin(), steps_, same);
    return steps_.front();
  }
  // Neither another size nor optimizer state that appears makes a step a stranger.
  const auto found = std::ranges::find_if(steps_, alike);
  const bool inherits = found != steps_.end() && is_near_limit(found->limit, outcome.limit);
  const int sightings = inherits ? found->sightings : 0;
  const Nanos credit = inherits ? std::exchange(found->credit, 0) : 0;
  const bool has_tried_link = inherits && found->has_tried_link && found->link == outcome.link;
  const bool has_tried_in_vain =
      inherits && (found->effort ? !found->has_useful_plan() : found->has_tried_in_vain);
  KnownStep& added = add(step);
  added.has_tried_link = has_tried_link;
  added.has_tried_in_vain = has_tried_in_vain;
  added.limit = outcome.limit;
  added.link = outcome.link;
  added.sightings = sightings;
  added.credit = credit;
  return added;
}

// Offloading must never make a step slower, whatever its plan has promised.
void KnownSteps::review_trial(KnownStep& guide, const Step& step, Nanos cost) {
  if (!guide.trial || step.moments.back().made > guide.step.moments.back().made) return;
  if (!std::exchange(guide.trial->is_settled, true)) return;
  if (cost - cost / kFreshPlanParts > guide.trial->old_cost) {
    guide.plan = std::move(guide.trial->old_plan);
    guide.has_failed_trial = true;
  }
  guide.trial.reset();
}

// Adds what a plan of its own would have saved a step that has followed another's.
void KnownSteps::review_guide(KnownStep& known, const KnownStep& guide, bool has_repeated,
                              Nanos cost) {
  const double misfit =
      misfit_of_scale(scale_of(known.step.moments.back().made, guide.step.moments.back().made));
  const double share = std::min(misfit - kToleratedMisfit, 1.0 / kFirstPlanParts) / 2;
  const Nanos overrun = guide.plan ? cost - guide.plan->cost - cost / 2 : 0;
  const Nanos parts = awaits_link(known) ? kFirstPlanParts : kFreshPlanParts;
  known.credit +=
      std::max({has_repeated || awaits_link(known) ? cost / parts : 0, overrun / kFirstPlanParts,
                static_cast<Nanos>(share * static_cast<double>(cost))});
}

// Decides whether the step should be planned again, and adds what that would have saved.
void KnownSteps::review_plan(KnownStep& known, const Step& step, const Outcome& outcome) {
  const Nanos cost = outcome.lost_time;
  const bool followed = known.plan && outcome.completed_plan == known.id;
  // Waits say little of a plan: they depend on what its first step finds in memory, and on holes.
  const Nanos overrun =
      followed ? (cost - outcome.wait) - (price(*known.plan, step) - known.plan->wait) : 0;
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
  if (!outcome.had_plan) known.online_cost = cost;
  const Nanos first_saving =
      (cost - outcome.wait) / kFirstPlanParts + outcome.wait / kFirstPlanPartsOfWait;
  if (awaits_link(known)) {
    known.credit += first_saving;
  } else if (!known.effort && !known.has_useful_plan()) {
    known.credit += cost / (known.has_tried_in_vain ? kFullPlanParts : kFirstPlanParts);
  } else if (!known.effort) {
    known.credit += std::max(overrun, cost / kFreshPlanParts);
  } else if (known.effort == Effort::kQuick) {
    known.credit += cost / kFullPlanParts;
  }
}

int KnownSteps::begin_step(const Progress& progress, Bytes limit, const Link& link) {
  limit_ = limit;
  link_ = link;
  KnownStep* const predicted = predict(progress);
  predicted_ = predicted != nullptr ? predicted->id : 0;
  int plans = 0;
  for (KnownStep& known : steps_) {
    // A step that was not predicted may come all the same, or one of about its size.
    const bool may_come = &known == predicted || (thrifty_ && known.last_use == learned_steps_ &&
                                                  known.step.first_hash == progress.hash &&
                                                  known.limit == limit && known.link == link);
    if (!may_come || !should_plan(known)) continue;
    plan(known);
    ++plans;
  }
  return plans;
}

// The step that most likely begins like this, or null.
KnownStep* KnownSteps::predict(const Progress& progress) {
  KnownStep* best = nullptr;
  int best_rank = 0;
  for (KnownStep& known : steps_) {
    if (known.step.first_hash != progress.hash ||
        known.step.moments.front().name != progress.next) {
      continue;
    }
    const bool close = is_close(known.step.first_untracked, progress.first_untracked, limit_);
    const int rank = !close ? 1 : known.id != steps_.front().successor ? 2 : 3;
    if (rank > best_rank) {
      best = &known;
      best_rank = rank;
    }
  }
  if (best == nullptr) return nullptr;
  if (best_rank > 1) {
    const Nanos credit = is_near_limit(best->limit, limit_) ? best->credit : 0;
    set_limit(*best, limit_, link_);
    best->credit = credit;
    return best;
  }
  if (thrifty_ && !should_plan(*best)) return nullptr;
  // Take it that whatever appeared or went since then does so for the whole step.
  Step shifted = best->step;
  const Bytes shift =
      progress.first_untracked - std::exchange(shifted.first_untracked, progress.first_untracked);
  for (Moment& moment : shifted.moments) {
    moment.fixed += shift;
    moment.fixed_peak += shift;
  }
  const int sightings = best->sightings;
  const bool has_tried_link = best->has_tried_link && best->link == link_;
  const Nanos credit = std::exchange(best->credit, 0);
  best = &add(shifted);
  set_limit(*best, limit_, link_);
  best->sightings = sightings;
  best->has_tried_link = has_tried_link;
  best->credit = credit;
  return best;
}

// Empty if its plan is of no use to this step.
std::optional<double> KnownSteps::misfit(const KnownStep& known, const Progress& progress) const {
  const Step& step = known.step;
  if (!known.has_useful_plan() || known.link != link_ || progress.moments >= step.size() - 1 ||
      step.moments[progress.moments].name != progress.next) {
    return std::nullopt;
  }
  const Moment* last = progress.moments > 0 ? &step.moments[progress.moments - 1] : nullptr;
  const double scale = scale_of(progress.made, last != nullptr ? last->made : 0);
  const Bytes lost_room =
      (known.limit - step.first_untracked) - (limit_ - progress.first_untracked);
  if ((last != nullptr ? last->hash : step.first_hash) != progress.hash || scale < kLeastScale ||
      scale > kMostScale || std::abs(lost_room) > limit_ / kNearParts) {
    return std::nullopt;
  }
  return misfit_of_scale(scale) +
         static_cast<double>(2 * std::abs(lost_room)) / static_cast<double>(limit_ + 1);
}

const KnownStep* KnownSteps::find_guide(const Progress& progress, const KnownStep* present) const {
  // Changing guides takes time, and the prediction is all that tells two of one size apart.
  constexpr double kBonusOfPresent = 0.02;
  constexpr double kBonusOfPredicted = 0.01;
  const KnownStep* best = nullptr;
  double least = 0;
  for (const KnownStep& known : steps_) {
    const std::optional<double> found = misfit(known, progress);
    if (!found) continue;
    const double score = *found - (&known == present        ? kBonusOfPresent
                                   : known.id == predicted_ ? kBonusOfPredicted
                                                            : 0);
    if (best != nullptr && score >= least) continue;
    best = &known;
    least = score;
  }
  return best;
}

bool KnownSteps::should_plan(const KnownStep& known) const {
  if (known.effort == Effort::kFull || known.online_cost == 0) return false;
  if (!thrifty_ || (awaits_link(known) && is_link_due(known))) return true;
  // Until then a plan without transfers comes as early as it would with no link.
  if (known.sightings < 2 || (awaits_link(known) && known.effort)) return false;
  const Link link = awaits_link(known) ? Link() : known.link;
  return known.credit >= planning_time(known.step, link, next_effort(known));
}

void KnownSteps::plan(KnownStep& known) const {
  const bool leaves_link_out = thrifty_ && awaits_link(known) && !is_link_due(known);
  known.effort = next_effort(known);
  if (!leaves_link_out) {
    known.credit = 0;
    known.has_tried_link = known.link.is_open();
  }
  std::optional<Plan> fresh = make_best_plan(
      known.step, known.limit, leaves_link_out || known.has_failed_trial ? Link() : known.link,
      *known.effort);
  // A quick plan for new costs is often worse than the full one that we have.
  if (known.plan) known.plan->cost = price(*known.plan, known.step);
  const bool old_is_better = fresh && known.plan && known.plan->cost < fresh->cost;
  if (old_is_better && !known.has_overrun) return;
  known.trial.reset();
  if (fresh && !fresh->transfers.empty()) {
    known.trial = {std::move(known.plan), known.last_cost, known.step.offloadables.empty()};
  }
  known.plan = std::move(fresh);
}

KnownStep& KnownSteps::add(const Step& step) {
  if (steps_.size() == kMostSteps) {
    // Steps of ever new sizes must not push out the plans that they follow.
    const auto plans = std::ranges::count_if(steps_, &KnownStep::has_useful_plan);
    const bool drops_a_plan = std::cmp_greater(plans, kMostPlans);
    steps_.erase(std::ranges::min_element(steps_, {}, [&](const KnownStep& known) {
      return std::pair(known.has_useful_plan() != drops_a_plan, known.last_use);
    }));
  }
  return steps_.emplace_front(
      KnownStep{.id = ++last_id_, .step = step, .last_use = learned_steps_});
}

Effort KnownSteps::next_effort(const KnownStep& known) const {
  return thrifty_ && (!known.effort || awaits_link(known)) ? Effort::kQuick : Effort::kFull;
}

}  // namespace dtr::engine::planner
