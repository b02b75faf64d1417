#pragma once

#include "runtime/history/new_results.h"
#include "runtime/offloading/offloadables.h"

// Note [Gradients leave too]
// A gradient is not recorded, so it can leave only as an offloadable constant. Waiting until
// autograd gives it to its weight would be too late:
//
//     f(model(a), model(b)).backward()  # Autograd holds half of each gradient for the other.
//     compiled(x).backward()            # One node makes all gradients, and returns them together.
//
// So a result of a backward pass becomes a constant at once if it has as many elements as a trained
// weight that may be offloaded. One that only happens to have as many is soon gone, and does no
// harm. An optimizer's state and temporaries are known in the same way.

namespace dtr::runtime {

// Optimizers make their state as blanks or copies, and compute their temporaries.
inline bool makes_optimizer_state(const Call& call) {
  return call.tensors.empty() || call.info.has(Quirk::kShapeOnly) ||
         (call.info.has(Quirk::kCopies) && !call.info.has(Quirk::kCasts));
}

// Makes offloadable what training adds to the weights: gradients, optimizer state and copies.
// Members that are not const may free the lock.
class ModelState {
 public:
  ModelState(const engine::Engine& engine, const Scopes& scopes, const StepTracker& steps,
             AllowedTensors& allowed, TrackedStorages& storages, Limiter& limiter,
             Offloadables& offloadables)
      : engine_(engine), scopes_(scopes), steps_(steps), allowed_(allowed), storages_(storages),
        limiter_(limiter), offloadables_(offloadables) {}

  void begin_step();
  void begin_backward();
  void begin_update();
  // Call when the settings change.
  void forget_decision() { decided_for_ = 0; }
  bool do_gradients_leave() const { return gradients_leave_; }

  // The storage can no longer be recomputed. It holds an average of the weights or the like, or a
  // gradient that has been expected.
  void convert_soon(CheckpointStorage& storage);
  // For a gradient that is recorded, but is soon to be kept; see Note [Riders].
  void expect_gradient(const Call& call, CheckpointStorage& storage, std::int64_t elements);

  // Whether an update is running whose state may be offloaded.
  bool is_making_state() const;
  // Whether a call that is not recorded, for this reason, may have results to convert.
  bool applies_to(const Call& call, Verdict verdict) const;
  // Where applies_to holds, this comes after the call has ended in the engine.
  void convert(const Call& call, const Circumstances& at, Verdict verdict, NewResults& found,
               std::span<c10::IValue> results);
  // These come before and after every call.
  void before_call() {
    if (!unsettled_.empty()) convert_settled();
  }
  void after_call(const Call& call, const Circumstances& at);

  bool expects_optimizer_state = false;  // Of the update that is running.

 private:
  void convert_once_settled(CheckpointStorage& storage, const Call& call, const Circumstances& at);
  void convert_settled();
  void decide_on_gradients(const Offloadables::Trained& trained);
  void end_loans_of(const Call& call, const Circumstances& at);
  void allow_trained_leaves(const Call& call);
  void note_joined_weights(const Call& call);

  const engine::Engine& engine_;
  const Scopes& scopes_;
  const StepTracker& steps_;
  AllowedTensors& allowed_;
  TrackedStorages& storages_;
  Limiter& limiter_;
  Offloadables& offloadables_;
  ska::flat_hash_set<std::int64_t> trained_sizes_;  // In elements, as of the last backward pass.
  ska::flat_hash_set<std::int64_t> joined_sizes_;
  std::vector<Offloadables::WeakStorage> to_convert_;
  std::vector<Offloadables::WeakStorage> unsettled_;
  const void* unsettled_node_ = nullptr;
  bool gradients_leave_ = true;
  // The bytes of the trained weights then, or 0. A decision holds until an update, as gradients
  // that are being accumulated would seem to have taken their own room.
  Bytes decided_for_ = 0;
  bool has_new_leaves_ = false;
};

}  // namespace dtr::runtime
