#include "engine/planner/known_steps.h"

#include <algorithm>
#include <cstdlib>
#include <tuple>
#include <utility>

namespace dtr::engine::planner {
namespace {

constexpr std::size_t kMostSteps = 12;
constexpr std::size_t kMostPlans = 8;
// Past so many plans, a new structure is probably a rare variant, such as a length that needs no
// padding. Its plan may never repay an advance.
constexpr std::ptrdiff_t kMostPlansOnAdvance = 2;
// Credit, and a plan for another limit or link, are protected until unused for so many steps.
constexpr std::uint64_t kMostIdleSteps = 32;
// A plan guides steps of so many times its own size.
constexpr double kLeastScale = 0.7;
constexpr double kMostScale = 1.125;
// Steps of one structure and size are the same step if their fixed memory is within this part of
// the limit.
constexpr Bytes kMemoryParts = 128;

bool is_close(Bytes a, Bytes b, Bytes limit) { return std::abs(a - b) <= limit / kMemoryParts; }

bool has_same_structure(const Step& a, const Step& b) {
  return a.size() == b.size() && a.moments.back().hash == b.moments.back().hash;
}

bool has_same_memory(const Step& a, const Step& b, Bytes limit) {
  return std::ranges::equal(a.moments, b.moments, [&](const Moment& x, const Moment& y) {
    return x.made == y.made && is_close(x.fixed + x.allocates, y.fixed + y.allocates, limit);
  });
}

// As if whatever has appeared or gone since the step began did so for all of it.
Step with_first_untracked(Step step, Bytes untracked) {
  const Bytes shift = untracked - std::exchange(step.first_untracked, untracked);
  for (Moment& moment : step.moments) {
    moment.fixed += shift;
    moment.fixed_peak += shift;
  }
  return step;
}

}  // namespace

void KnownSteps::learn(const Step& step, const Outcome& outcome) {
  // Without pressure there is nothing to save, and then not even a copy is worth its time.
  if (thrifty_ && !outcome.evicted) return;
  ++learned_steps_;
  if (Entry* guide = find(outcome.completed_plan)) guide->last_use = learned_steps_;
  const std::uint64_t previous = entries_.empty() ? 0 : entries_.front().known.id();
  Entry& entry = find_or_add(step, outcome);
  entry.last_use = learned_steps_;
  entry.known.adjust_limit(outcome.limit);

  // Adding a step may have dropped either of these.
  if (Entry* before = find(previous)) before->successor = entry.known.id();
  Entry* const guide = find(outcome.completed_plan);
  if (guide != nullptr && guide != &entry) {
    entry.known.review_guided(step, outcome, guide->known);
  } else {
    entry.known.review(step, outcome);
  }
  if (guide != nullptr) guide->known.review_as_guide(step, outcome);
}

KnownSteps::Entry* KnownSteps::find(std::uint64_t id) {
  const auto found = std::ranges::find(entries_, id, [](const Entry& e) { return e.known.id(); });
  return found != entries_.end() ? &*found : nullptr;
}

KnownSteps::Entry& KnownSteps::find_or_add(const Step& step, const Outcome& outcome) {
  const auto is_alike = [&](const Entry& e) { return has_same_structure(e.known.step(), step); };
  const auto is_alike_here = [&](const Entry& entry) {
    return is_alike(entry) && entry.known.runs_under(outcome.limit, outcome.link);
  };
  const auto same = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return is_alike_here(entry) && has_same_memory(entry.known.step(), step, outcome.limit);
  });
  if (same != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, same);
    return entries_.front();
  }
  auto alike = std::ranges::find_if(entries_, is_alike_here);
  if (alike == entries_.end()) alike = std::ranges::find_if(entries_, is_alike);
  return add(step, outcome.limit, outcome.link, alike != entries_.end() ? &alike->known : nullptr);
}

// `alike` may be null.
KnownSteps::Entry& KnownSteps::add(Step step, Bytes limit, const Link& link, KnownStep* alike) {
  Entry added{KnownStep(++last_id_, std::move(step), limit, link, thrifty_), learned_steps_};
  if (alike != nullptr) added.known.inherit_from(*alike);
  const auto has_plan_here = [&](const Entry& entry) {
    return entry.known.useful_plan() != nullptr && entry.known.runs_under(limit, link);
  };
  if (std::ranges::count_if(entries_, has_plan_here) >= kMostPlansOnAdvance)
    added.known.refuse_advance();
  if (entries_.size() == kMostSteps) {
    // Steps of ever new sizes must not push out the plans that they follow, nor the credit that a
    // rarer structure is saving up.
    const auto is_recent = [&](const Entry& entry) {
      return learned_steps_ - entry.last_use <= kMostIdleSteps;
    };
    const auto has_plan = [&](const Entry& entry) {
      return has_plan_here(entry) || (entry.known.useful_plan() != nullptr && is_recent(entry));
    };
    const bool drops_a_plan =
        std::cmp_greater(std::ranges::count_if(entries_, has_plan), kMostPlans);
    entries_.erase(std::ranges::min_element(entries_, {}, [&](const Entry& entry) {
      const bool is_saving_up = !has_plan(entry) && entry.known.has_credit() && is_recent(entry);
      return std::tuple(has_plan(entry) != drops_a_plan, is_saving_up, entry.last_use);
    }));
  }
  return entries_.emplace_front(std::move(added));
}

int KnownSteps::begin_step(const Progress& progress, Bytes limit, const Link& link) {
  limit_ = limit;
  link_ = link;
  const KnownStep* const predicted = predict(progress);
  predicted_ = predicted != nullptr ? predicted->id() : 0;
  int plans = 0;
  for (auto& [known, last_use, successor] : entries_) {
    // The last step may come again though it is not predicted, or one of about its size.
    const bool may_come_again = thrifty_ && last_use == learned_steps_ &&
                                known.step().first_hash == progress.hash &&
                                known.limit() == limit && known.link() == link;
    if ((&known != predicted && !may_come_again) || !known.should_plan()) continue;
    known.plan();
    ++plans;
  }
  return plans;
}

// The step that most likely begins like this, or null.
KnownStep* KnownSteps::predict(const Progress& progress) {
  struct Fit {
    bool has_this_limit, has_this_memory, came_next_before;
    auto operator<=>(const Fit&) const = default;
  };
  KnownStep* best = nullptr;
  Fit best_fit{};
  for (Entry& entry : entries_) {
    const Step& step = entry.known.step();
    if (step.first_hash != progress.hash || step.moments.front().name != progress.next) continue;
    const bool close = is_close(step.first_untracked, progress.first_untracked, limit_);
    const Fit fit{entry.known.runs_under(limit_, link_), close,
                  close && entry.known.id() == entries_.front().successor};
    if (best == nullptr || fit > best_fit) {
      best = &entry.known;
      best_fit = fit;
    }
  }
  if (best == nullptr) return nullptr;
  if (best_fit.has_this_limit && best_fit.has_this_memory) {
    best->adjust_limit(limit_);
    return best;
  }
  if (thrifty_ && !best->should_plan()) return nullptr;
  return &add(with_first_untracked(best->step(), progress.first_untracked), limit_, link_, best)
              .known;
}

// Empty if its plan is of no use to this step.
std::optional<double> KnownSteps::misfit(const KnownStep& known, const Progress& progress) const {
  const Step& step = known.step();
  if (known.useful_plan() == nullptr || known.link() != link_ ||
      progress.moments >= step.size() - 1 || step.moments[progress.moments].name != progress.next) {
    return std::nullopt;
  }
  const Moment* last = progress.moments > 0 ? &step.moments[progress.moments - 1] : nullptr;
  const double scale = scale_of(progress.made, last != nullptr ? last->made : 0);
  // The limit under which this step would have the room that the plan's had.
  const Bytes planned_limit = known.limit() - step.first_untracked + progress.first_untracked;
  if ((last != nullptr ? last->hash : step.first_hash) != progress.hash || scale < kLeastScale ||
      scale > kMostScale || !is_near_limit(planned_limit, limit_)) {
    return std::nullopt;
  }
  return misfit_of_scale(scale) + 2 * std::abs(scale_of(planned_limit, limit_) - 1);
}

const KnownStep* KnownSteps::find_guide(const Progress& progress, const KnownStep* present) const {
  // A plan with transfers has soon sent away what another counts on, so it stays while it fits.
  constexpr Index kPartsBeforeItStays = 64;
  if (present != nullptr && progress.moments > present->step().size() / kPartsBeforeItStays &&
      misfit(*present, progress) && !present->useful_plan()->transfers.empty()) {
    return present;
  }
  // Changing guides takes time, and the prediction is all that tells two of one size apart.
  constexpr double kBonusOfPresent = 0.02;
  constexpr double kBonusOfPredicted = 0.01;
  const KnownStep* best = nullptr;
  double least = 0;
  for (const Entry& entry : entries_) {
    const KnownStep& known = entry.known;
    const std::optional<double> found = misfit(known, progress);
    if (!found) continue;
    const double score = *found - (&known == present          ? kBonusOfPresent
                                   : known.id() == predicted_ ? kBonusOfPredicted
                                                              : 0);
    if (best != nullptr && score >= least) continue;
    best = &known;
    least = score;
  }
  return best;
}

}  // namespace dtr::engine::planner
