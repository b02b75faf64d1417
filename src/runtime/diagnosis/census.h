// Note [The census]
// A peak is explained after it has passed. So at the end of a call that has set a new one, we list
// what is resident: the engine's values, and the plain storages whose origins are known. That takes
// time in proportion to their number, so it is done only as often as the step's own time pays for.
// What a list has missed of the peak counts as workspace.
#pragma once

#include <dtr/explanation.h>

#include "checkpoint_tensor/held_inputs.h"
#include "runtime/diagnosis/attribution.h"
#include "runtime/history/roles.h"
#include "runtime/scope/scopes.h"

namespace dtr::runtime {

class Census {
 public:
  Census(const engine::Engine& engine, device::Device& device, Scopes& scopes,
         const checkpoint_tensor::HeldInputs& held, const Roles& roles, const Origins& origins)
      : engine_(engine), device_(device), scopes_(scopes), held_(held), roles_(roles),
        origins_(origins) {}

  // `cost` is the time of the call that has just ended.
  void after_call(engine::Nanos cost);
  // With fewer bytes in use, no scope would get a new peak or snapshot. Set by after_call.
  Bytes least_telling_high() const { return least_telling_high_; }
  // Allows a few lists at once, where a peak is likely.
  void expect_peak();

  // Of this very moment.
  Snapshot take(Bytes peak = 0) const;
  Explanation explain(const Snapshot& snapshot, Bytes peak, const Scope& scope) const;
  Explanation explain_peak(Scope& scope);

 private:
  engine::Nanos price() const;

  const engine::Engine& engine_;
  device::Device& device_;
  Scopes& scopes_;
  const checkpoint_tensor::HeldInputs& held_;
  const Roles& roles_;
  const Origins& origins_;
  engine::Nanos credit_ = 0;
  Bytes least_telling_high_ = 0;
};

}  // namespace dtr::runtime
