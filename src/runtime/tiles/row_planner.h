// Tells the engine whether a call can run a few rows at a time, and what that takes.
// See Note [Tiles].
//
// Note [Gradients by rows]
// Gradients are not recorded, but a loss's must be, to be born evicted. A log has to show the same
// calls at any limit, so the rule does not ask for room: a large gradient is recorded if its call
// runs by rows and reads no large plain tensor. That holds from the loss to the first product,
// and through the products that are split.
// Whatever is left of them after the backward pass is kept, as an optimizer expects.
#pragma once

#include "runtime/history/roles.h"
#include "runtime/limit/limiter.h"
#include "runtime/scope/circumstances.h"

namespace dtr::runtime {

// The gradient_depth of the call's results: one more than the most that its inputs have.
int gradient_depth_of(const Call& call);

class RowPlanner {
 public:
  RowPlanner(engine::Engine& engine, const Scopes& scopes, checkpoint_tensor::HeldInputs& held,
             const Roles& roles, const Limiter& limiter)
      : engine_(engine), scopes_(scopes), held_(held), roles_(roles), limiter_(limiter) {}

  struct Ways {
    engine::RowInfo rows;     // Empty if the call must run whole, or is too small to gain.
    engine::SplitInfo split;  // What splitting it would take, whether or not `rows` says so.
  };
  // Its result is taken to be unrecorded. REQUIRES: the operator has a row rule.
  Ways describe(const Call& call, const Circumstances& at) const;
  bool is_gradient_worth_recording(const Call& call, const Circumstances& at,
                                   const engine::RowInfo& rows) const;
  // Fills in what depends on the verdict, and on Argument::input.
  engine::CallByRows prepare(const Call& call, const Circumstances& at, engine::RowInfo rows,
                             bool is_recorded) const;

 private:
  void count_staying_model(c10::Device device, engine::SplitInfo& split) const;
  bool may_be_large(const Call& call) const;
  engine::RowInfo decide_on_split(const engine::SplitInfo& split) const;

  engine::Engine& engine_;
  const Scopes& scopes_;
  checkpoint_tensor::HeldInputs& held_;
  const Roles& roles_;
  const Limiter& limiter_;
};

}  // namespace dtr::runtime
