#pragma once

#include <vector>

#include "engine/planner/schedule.h"

namespace dtr::engine::planner {

// What it costs to hold one byte through each moment: most where the schedule passes its target,
// and a little where it comes close.
class Prices {
 public:
  explicit Prices(Schedule& schedule) : schedule_(schedule) {}

  // Sets the target, and weighs all moments alike.
  void aim(Bytes target);
  // Weighs the moments that pass the target by how near they are to the peak, to this power. With
  // equal weights, many long gaps are split where one short gap across the peak costs less.
  void focus(int power);
  // Doubles the weight of the moments that pass the target, so that others may give way to them.
  void insist();
  void update();

  // The weighted sum of the bytes by which moments pass the target. Exact, unlike the prices.
  double excess();
  // The price of the runs after `from`, up to and including `to`.
  double between(Position from, Position to) const { return through(to) - through(from); }
  bool passes_target(Index first, Index last) const {
    return moments_[last + 1].over_before > moments_[first].over_before;
  }

 private:
  struct Priced {
    double before = 0;  // The sum over the earlier moments.
    Index over_before = 0;
    Index peak_op = 0;  // The run that bears the moment's price.
  };

  double through(Position position) const {
    const bool past_peak = position.op >= moments_[position.moment].peak_op;
    return moments_[position.moment + (past_peak ? 1 : 0)].before;
  }

  Schedule& schedule_;
  Bytes target_ = 0;
  std::vector<double> weights_;
  std::vector<Priced> moments_;
};

}  // namespace dtr::engine::planner
