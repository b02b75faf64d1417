#include "runtime/scope/slowdown_meter.h"

#include <utility>

namespace dtr::runtime {

void SlowdownMeter::begin_step(std::uint64_t first_operator) {
  // More than this is no slow backward pass, but one whose forward pass lay in another step.
  constexpr double kMostCostPerForward = 8;
  if (const Step& last = steps_.back(); last.forward_cost > 0) {
    const double ratio = static_cast<double>(last.cost) / static_cast<double>(last.forward_cost);
    cost_per_forward_ = std::clamp(ratio, kUsualCostPerForward, kMostCostPerForward);
  }
  if (std::exchange(has_begun_backward_, false)) last_training_cost_ = steps_.back().cost;
  if (steps_.size() == kMostSteps) steps_.pop_front();
  steps_.push_back({.first_operator = first_operator});
  counted_steps_ = 1;
  replay_time_ = blamed_wait_ = excused_wait_ = 0;
}

void SlowdownMeter::add_replay(std::uint64_t op, engine::Nanos cost) {
  replay_time_ += cost;
  while (counted_steps_ < steps_.size() &&
         op < steps_[steps_.size() - counted_steps_].first_operator) {
    ++counted_steps_;
  }
}

void SlowdownMeter::add_wait(engine::Nanos time) {
  steps_.back().cost += time;
  excused_wait_ += time;
}

void SlowdownMeter::blame_replays_for(engine::Nanos wait) {
  wait = std::min(wait, excused_wait_);
  excused_wait_ -= wait;
  steps_.back().cost -= wait;
  blamed_wait_ += wait;
}

double SlowdownMeter::plain_cost() const {
  Step sum;
  for (std::size_t i = steps_.size() - counted_steps_; i < steps_.size(); ++i) {
    sum.cost += steps_[i].cost;
    sum.forward_cost += steps_[i].forward_cost;
  }
  // The last replays come before the last of the backward pass, so we err on the side of more.
  constexpr double kMargin = 1.1;
  return kMargin * std::max(static_cast<double>(sum.cost),
                            cost_per_forward_ * static_cast<double>(sum.forward_cost));
}

}  // namespace dtr::runtime
