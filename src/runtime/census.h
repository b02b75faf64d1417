// Note [The census]
// A peak is explained after it has passed. So at the end of a call that has set a new one, we list
// what is resident: the engine's values, and the plain storages whose origins are known. That takes
// time in proportion to their number, so it is done only as often as the step's own time pays for.
// What a list has missed of the peak counts as workspace.
#pragma once

#include <dtr/explanation.h>

#include "checkpoint_tensor/held_inputs.h"
#include "runtime/origins.h"
#include "runtime/scopes.h"

namespace dtr::runtime {

using engine::Bytes;

struct Snapshot {
  Bytes peak = 0;
  Bytes in_use = 0;  // When the list was made; the rest of the peak was workspace.
  Bytes unevictable = 0;
  std::vector<std::pair<Origin, Bytes>> items;
};

// Members need the lock.
class Census {
 public:
  Census(const engine::Engine& engine, device::Device& device, Scopes& scopes,
         const checkpoint_tensor::HeldInputs& held)
      : engine_(engine), device_(device), scopes_(scopes), held_(held) {}

  // `cost` is the time of the call that has just ended.
  void after_call(engine::Nanos cost);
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
  engine::Nanos credit_ = 0;
};

}  // namespace dtr::runtime
