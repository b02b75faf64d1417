#include "engine/planner/offload_planner.h"

#include <algorithm>

#include "engine/planner/transfer_timing.h"

namespace dtr::engine::planner {
namespace {

constexpr Nanos kUsualAttempts = 15;
constexpr double kLowestPrice = 1.0 / 64;
constexpr int kBisections = 6;
constexpr Nanos kHiddenWaitParts = 16;
// Even a hidden transfer takes a little from the step: it needs the memory's bandwidth, or a core.
constexpr Nanos kTollParts = 32;

struct Attempt {
  OffloadChoice choice;
  // The share of the spare memory that replays leave free, for fetching ahead and for stores.
  double headroom = 1.0 / 8;
};

class OffloadSearch {
 public:
  OffloadSearch(const Step& step, Bytes limit, const Link& link)
      : step_(step), limit_(limit), link_(link) {}

  // Improves one thing at a time, as they hardly depend on each other.
  void run(bool fits_with_all_constants, Effort effort) {
    const Bytes spare = limit_ - largest_moment(FetchingStep(step_, link_, {}).step);
    if (spare < 0) return;
    best_.choice.staying_bytes = fits_with_all_constants ? kNoLimit : 0;
    if (!consider(best_)) vary(&Attempt::headroom, 0.0);
    find_price();
    if (!step_.offloadables.empty()) {
      for (const Bytes eighths : {0, 4, 6, 7}) {
        Attempt attempt = best_;
        attempt.choice.staying_bytes = spare / 8 * eighths;
        if (attempt.choice.staying_bytes != best_.choice.staying_bytes) consider(attempt);
      }
    }
    if (!vary(&Attempt::headroom, 1.0 / 32)) vary(&Attempt::headroom, 1.0 / 2);
    if (plan_ && effort == Effort::kFull) consider(best_, effort);
  }

  // Unless recomputation alone is as good.
  std::optional<Plan> take_plan(std::optional<Plan> recomputing) {
    return plan_ && (!recomputing || cost_ < recomputing->cost) ? std::move(plan_)
                                                                : std::move(recomputing);
  }

 private:
  bool vary(double Attempt::*field, double value) {
    Attempt attempt = best_;
    attempt.*field = value;
    return consider(attempt);
  }

  bool consider_price(double price) {
    Attempt attempt = best_;
    attempt.choice.price = price;
    return consider(attempt);
  }

  // Lower prices pay until the step begins to wait, so the best lies near that edge.
  void find_price() {
    const auto is_hidden = [&] { return last_wait_ <= cost_ / kHiddenWaitParts; };
    if (!is_hidden()) {
      for (const double price : {0.25, 4.0, 32.0}) consider_price(price);
      return;
    }
    double hidden = 1;
    while (hidden > kLowestPrice) {
      consider_price(hidden / 2);
      if (!is_hidden()) break;
      hidden /= 2;
    }
    double waiting = hidden / 2;
    for (int round = 0; round < kBisections && hidden > kLowestPrice; ++round) {
      const double middle = (hidden + waiting) / 2;
      consider_price(middle);
      (is_hidden() ? hidden : waiting) = middle;
    }
  }

  // Returns whether it is the best so far.
  bool consider(Attempt attempt, Effort effort = Effort::kQuick) {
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

  const Step& step_;
  Bytes limit_;
  const Link& link_;
  Attempt best_;
  std::optional<Plan> plan_;
  Nanos cost_ = kForever;
  Nanos last_wait_ = 0;  // Of the last attempt.
};

}  // namespace

std::optional<Plan> make_plan(const Step& step, Bytes limit, const Link& link, Effort effort) {
  std::optional<Plan> recomputing = make_plan(step, limit, effort);
  if (!link.is_open() || (recomputing && recomputing->cost == 0)) return recomputing;
  OffloadSearch search(step, limit, link);
  search.run(recomputing.has_value(), effort);
  return search.take_plan(std::move(recomputing));
}

Nanos planning_time(const Step& step, const Link& link, Effort effort) {
  if (!link.is_open()) return planning_time(step, effort);
  return 2 * planning_time(step, effort) + kUsualAttempts * planning_time(step, Effort::kQuick);
}

}  // namespace dtr::engine::planner
