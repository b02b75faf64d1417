// Note [History that costs more than it saves]
// Recomputing from a plain tensor keeps that tensor for longer than plain PyTorch would:
//
//     for batch in loader:
//         predictions.append(model(batch))   # Each would keep its batch, and a recipe per layer.
//
// So history is let go, by keeping the live values that depend on it, where it takes more than
// evicting them could free. That is judged for each connected piece of history, and for each input
// that is no smaller than what was computed from it, such as noise from NumPy. Bookkeeping
// counts too, or a state that is carried for ever would keep every step.
#pragma once

#include <vector>

#include "runtime/step_tracker.h"
#include "runtime/tracked_storages.h"

namespace dtr::runtime {

// The live values that could not be recomputed without one of `sources`, oldest first, leaving out
// those that depend on them only through another such value.
std::vector<engine::Value*> nearest_live_dependents(std::vector<engine::Value*> sources);

// All members need the lock.
class History {
 public:
  History(const engine::Engine& engine, Ledger& ledger, device::Device& device,
          checkpoint_tensor::HeldInputs& held, TrackedStorages& storages, const StepTracker& steps)
      : engine_(engine),
        ledger_(ledger),
        device_(device),
        held_(held),
        storages_(storages),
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

  const engine::Engine& engine_;
  Ledger& ledger_;
  device::Device& device_;
  checkpoint_tensor::HeldInputs& held_;
  TrackedStorages& storages_;
  const StepTracker& steps_;
  std::size_t calls_ = 0;        // Since the last look.
  std::size_t values_then_ = 0;  // The fewest since the last look.
  Bytes abandoned_then_ = 0;
};

}  // namespace dtr::runtime
