// Note [Thrashing]
// A step thrashes if recomputation makes it more than max_slowdown times slower. We must know that
// before it ends, so its own cost is estimated from its forward pass. That pass may lie in an
// earlier step:
//
//     fake = G(z)
//     D(fake.detach()).backward()   # This ends a step.
//     D(fake).backward()            # G is recomputed here, so G's first run counts here too.
//
// A wait for an offloaded value is the step's own, unless only replays have read that value by the
// time that it leaves again. Early in a step, one such wait behind queued stores can be far longer
// than all that has run. So until the backward pass begins, as much of those waits as the last
// training step took is left out.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>

#include "engine/types.h"

namespace dtr::runtime {

class SlowdownMeter {
 public:
  // Operators with at least this id belong to the new step.
  void begin_step(std::uint64_t first_operator);
  // `is_forward` says that a backward pass may follow for it.
  void add_first_run(engine::Nanos cost, bool is_forward) {
    Step& step = steps_.back();
    step.cost += cost;
    if (is_forward) step.forward_cost += cost;
    if (!is_forward && step.forward_cost > 0) has_begun_backward_ = true;
  }
  void add_replay(std::uint64_t op, engine::Nanos cost);
  // A step that must wait for its weights is that much longer with no recomputation at all.
  void add_wait(engine::Nanos time);
  // So much of that has turned out to serve only replays.
  void blame_replays_for(engine::Nanos wait);
  // After a refusal, so that the program can still read its tensors.
  void forgive() { replay_time_ = blamed_wait_ = 0; }

  // The time that this step has spent in recomputation.
  engine::Nanos lost() const {
    const engine::Nanos grace = has_begun_backward_ ? 0 : last_training_cost_;
    return replay_time_ + std::max<engine::Nanos>(blamed_wait_ - grace, 0);
  }
  // What the work that it recomputes from takes in plain PyTorch, backward passes to come included.
  double plain_cost() const;

 private:
  struct Step {
    std::uint64_t first_operator = 0;
    engine::Nanos cost = 0;
    engine::Nanos forward_cost = 0;
  };
  // A backward pass takes about twice its forward pass, unless the last step has shown otherwise.
  static constexpr double kUsualCostPerForward = 3;
  static constexpr std::size_t kMostSteps = 64;

  std::deque<Step> steps_{Step()};
  std::size_t counted_steps_ = 1;  // The latest ones.
  double cost_per_forward_ = kUsualCostPerForward;
  engine::Nanos last_training_cost_ = 0;  // Of the last step that had a backward pass.

  // Of this step.
  bool has_begun_backward_ = false;
  engine::Nanos replay_time_ = 0;
  engine::Nanos blamed_wait_ = 0;
  engine::Nanos excused_wait_ = 0;
};

}  // namespace dtr::runtime
