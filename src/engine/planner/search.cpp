#include "engine/planner/search.h"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace dtr::engine::planner {
namespace {

constexpr double kNoScore = std::numeric_limits<double>::infinity();
// A rate at which any replay is better than holding memory.
constexpr double kHighestRate = 1e30;
constexpr int kReach = 256;
// A split goes ahead if its exact ratio is within this factor of the next estimate.
constexpr double kTolerance = 1.1;

constexpr auto kIsWorse = [](const auto& a, const auto& b) {
  return std::tie(a.ratio, a.gap.item, a.gap.use) > std::tie(b.ratio, b.gap.item, b.gap.use);
};

}  // namespace

bool Search::shrink(Bytes target, const Bounds& bounds) {
  prices_.aim(target);
  if (bounds.focus > 0) prices_.focus(bounds.focus);
  int stalls = 0;
  double ceiling = 0;
  while (schedule_.peak() > target) {
    splitter_.set_reach(kReach << std::min(stalls, 2));
    prices_.update();
    collect_candidates(bounds.noise);
    const double start = prices_.excess();
    double excess = start;
    // The prices are stale once half of the excess is gone.
    while (!candidates_.empty() && excess > start / 2) {
      if (schedule_.work() > bounds.work || schedule_.cost() > bounds.cost) return false;
      // Splits open new gaps and make others cheaper, so look again before paying much more.
      if (candidates_.front().ratio > ceiling) {
        ceiling = 2 * candidates_.front().ratio;
        if (excess < start) break;
      }
      Candidate candidate = pop();
      if (!splitter_.is_open(candidate.gap)) continue;
      if (candidate.quoted) {
        excess = try_split(candidate, excess);
      } else {
        find_rate(candidate);
        push(candidate);
      }
    }
    if (excess < start) continue;
    if (++stalls > bounds.stalls) return false;
    prices_.insist();
  }
  return true;
}

void Search::relax(Bytes target) {
  prices_.aim(target);
  prices_.update();
  const Step& step = schedule_.step();
  std::vector<std::pair<double, Position>> order;
  for (const Position replay : schedule_.replays()) {
    if (!schedule_.can_remove(replay)) continue;
    double burden = 1;
    for (const Index item : step.outputs_of(replay.op)) {
      if (!schedule_.is_held_after(item, replay)) continue;
      burden += static_cast<double>(step.items[item].bytes) *
                prices_.between(*schedule_.around(item, replay).before, replay);
    }
    const std::size_t mark = schedule_.mark();
    const Nanos cost = schedule_.cost();
    schedule_.remove(replay);
    const auto saving = static_cast<double>(cost - schedule_.cost());
    if (schedule_.peak() <= target) order.emplace_back(burden / saving, replay);
    schedule_.undo(mark);
  }
  std::ranges::sort(order);
  for (const auto& [ratio, replay] : order) {
    if (!schedule_.contains(replay) || !schedule_.can_remove(replay)) continue;
    const std::size_t mark = schedule_.mark();
    schedule_.remove(replay);
    if (schedule_.peak() > target) schedule_.undo(mark);
  }
}

void Search::collect_candidates(double noise) {
  const Step& step = schedule_.step();
  candidates_.clear();
  for (Index item = 0; item < std::ssize(step.items); ++item) {
    const auto touches = schedule_.touches(item);
    for (std::size_t i = 1; i < touches.size(); ++i) {
      const Gap gap{item, touches[i]};
      const Index from = touches[i - 1].moment;
      if (gap.use.op == step.items[item].producer || from == gap.use.moment ||
          !prices_.passes_target(from, gap.use.moment)) {
        continue;
      }
      const double handicap = 1 + noise * static_cast<double>(draw(1024)) / 1024;
      const double ratio = splitter_.optimistic_ratio(gap);
      if (ratio < kNoScore) candidates_.push_back({ratio * handicap, handicap, gap});
    }
    schedule_.add_work(std::ssize(touches));
  }
  std::ranges::make_heap(candidates_, kIsWorse);
}

void Search::push(const Candidate& candidate) {
  if (std::isinf(candidate.ratio)) return;
  candidates_.push_back(candidate);
  std::ranges::push_heap(candidates_, kIsWorse);
}

Search::Candidate Search::pop() {
  std::ranges::pop_heap(candidates_, kIsWorse);
  const Candidate candidate = candidates_.back();
  candidates_.pop_back();
  schedule_.add_work(24);
  return candidate;
}

// The best ratio comes from the quote whose rate is that very ratio (Dinkelbach's method).
void Search::find_rate(Candidate& candidate) {
  double best = kNoScore;
  const auto improves = [&](double rate) {
    const double ratio = splitter_.quote(candidate.gap, rate).ratio();
    if (ratio >= best) return false;
    best = ratio;
    candidate.rate = rate;
    return true;
  };
  const double optimistic = candidate.ratio / candidate.handicap;
  for (const double rate : {candidate.ratio, 16 * candidate.ratio, kHighestRate}) {
    if (improves(rate)) break;
  }
  for (int round = 0; round < 2 && best < kNoScore && best > 1.01 * optimistic; ++round) {
    if (!improves(best)) break;
  }
  candidate.ratio = best * candidate.handicap;
  candidate.quoted = true;
}

// Splits the gap if its exact ratio still leads, and returns the excess.
double Search::try_split(Candidate& candidate, double excess) {
  const std::size_t mark = schedule_.mark();
  const Nanos cost = schedule_.cost();
  if (splitter_.quote(candidate.gap, candidate.rate).relief > 0) splitter_.apply();
  const double left = schedule_.mark() > mark ? prices_.excess() : excess;
  const auto added = static_cast<double>(std::max<Nanos>(schedule_.cost() - cost, 0));
  const double ratio =
      left < excess ? candidate.handicap * (added + 1) / (excess - left) : kNoScore;
  if (ratio < kNoScore && (candidates_.empty() || ratio <= kTolerance * candidates_.front().ratio))
    return left;

  schedule_.undo(mark);
  if (ratio < kNoScore) {
    candidate.ratio = ratio;
    push(candidate);
  } else if (candidate.rate < kHighestRate) {
    // Holding an input longer made another moment pass the target.
    candidate.rate = kHighestRate;
    candidate.ratio =
        std::max(candidate.ratio, splitter_.quote(candidate.gap, kHighestRate).ratio());
    push(candidate);
  }
  return excess;
}

}  // namespace dtr::engine::planner
