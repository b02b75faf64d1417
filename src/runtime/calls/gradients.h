// Note [What follows from gradients]
// Gradients stay plain tensors, which is what optimizers and DDP expect. An optimizer's state lives
// for all steps, and as a checkpoint tensor would keep each step's gradients alive. torch.optim
// tells us when it runs, but optimizers are also written by hand, in place or not:
//
//     loss.backward()
//     momentum = 0.9 * momentum + p.grad   # Reads a gradient, so it is not recorded.
//     p.data = p.data - lr * momentum      # Nor is this, as momentum follows from one.
//
// So we mark the storages that a backward pass makes. Until autograd's graph grows again, nothing
// that reads a marked storage is recorded, and what it makes is marked too.
#pragma once

#include "runtime/history/tracked_storages.h"
#include "runtime/scope/circumstances.h"
#include "runtime/scope/scopes.h"

namespace dtr::runtime {

class Gradients {
 public:
  Gradients(const engine::Engine& engine, const Scopes& scopes, const StepTracker& steps,
            TrackedStorages& storages)
      : engine_(engine), scopes_(scopes), steps_(steps), storages_(storages) {}

  bool does_follow(const Call& call, const Circumstances& at) const;
  // For a call that follows from gradients.
  void mark(c10::StorageImpl& result, const Circumstances& at);
  void mark_writes(const Call& call, const Circumstances& at);
  // Whether the call is an optimizer's, though it may read no gradient.
  bool is_update(const Call& call, const Circumstances& at) const;

  // See Note [Gradients by rows]. The second comes outside a backward pass, and may free the lock.
  void note_recorded() { has_recorded_any_ = true; }
  void keep_recorded();

  // For the results of calls that wait; see Note [Riders].
  void note_waiting(CheckpointStorage& result);
  bool is_any_waiting() const { return !waiting_.empty(); }
  bool reads_waiting(const Call& call) const;
  // Computes them all, and makes them plain. It may free the lock.
  void keep_waiting();

 private:
  bool copies_model_state(const Call& call) const;

  const engine::Engine& engine_;
  const Scopes& scopes_;
  const StepTracker& steps_;
  TrackedStorages& storages_;
  device::StorageSet marked_;
  std::vector<c10::weak_intrusive_ptr<CheckpointStorage>> waiting_;
  bool has_recorded_any_ = false;
};

}  // namespace dtr::runtime
