// Note [History that costs more than it saves]
// Recomputing from a plain tensor keeps that tensor for longer than plain PyTorch would:
//
//     for batch in loader:
//         predictions.append(model(batch))   # Each would keep its batch, and a recipe per layer.
//
// So history is let go, by keeping the live values that depend on it, where it takes more than
// evicting them could free. That is judged for each connected piece of history, and for single
// inputs too. Take `y = x + noise`, with `noise` from NumPy. To recompute `y` we would have to keep
// `noise`, which is as large, so we keep `y`. Our own records count as well, or a state that is
// carried from step to step would keep a record of every step.
#pragma once

#include <vector>

#include "runtime/history/tracked_storages.h"
#include "runtime/scope/step_tracker.h"

namespace dtr::runtime {

class History {
 public:
  History(engine::Engine& engine, Ledger& ledger, device::Device& device, HeldInputs& held,
          TrackedStorages& storages, const StepTracker& steps)
      : engine_(engine), ledger_(ledger), device_(device), held_(held), storages_(storages),
        steps_(steps) {}

  enum class Moment : std::uint8_t { kBeforeCall, kBudgetOpens, kAfterStep };

  // Lets go of what costs more than it saves. It may recompute, and so free the lock. It looks only
  // so often that its cost per call is constant.
  void trim(Moment moment);

  // These two recompute nothing, and so can run inside an allocation. They return whether they let
  // go of anything.
  bool trim_before_evicting();
  // Frees `bytes` of abandoned inputs, whatever they save; or nothing, if it cannot free as many.
  bool let_go_of(Bytes bytes);

 private:
  struct Rules {
    bool may_recompute = true;
    bool counts_bookkeeping = true;
    bool expects_backward = true;
    bool drops_ties = false;
  };

  bool has_abandoned_much();
  std::vector<engine::Value*> find_uneconomic(const Rules& rules);
  bool keep_resident(const std::vector<engine::Value*>& values);

  engine::Engine& engine_;
  Ledger& ledger_;
  device::Device& device_;
  HeldInputs& held_;
  TrackedStorages& storages_;
  const StepTracker& steps_;
  std::size_t calls_ = 0;        // Since the last look.
  std::size_t values_then_ = 0;  // The fewest since the last look.
  Bytes abandoned_then_ = 0;
};

}  // namespace dtr::runtime
