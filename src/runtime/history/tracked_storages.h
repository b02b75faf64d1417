#pragma once

#include "checkpoint_tensor/held_inputs.h"
#include "checkpoint_tensor/slot.h"
#include "runtime/history/ledger.h"
#include "runtime/history/running_kernels.h"
#include "runtime/scope/verdict.h"

namespace dtr::runtime {

using checkpoint_tensor::CheckpointStorage;
using checkpoint_tensor::HeldInputs;
using checkpoint_tensor::Slot;

// One device's checkpoint storages, and the ways in which they leave the engine. Members may free
// the lock, to recompute or to wait. All do nothing to a storage that is plain.
class TrackedStorages final : public checkpoint_tensor::StorageOwner {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;
    // The last chance to give a resident value another buffer.
    virtual void before_turning_plain(engine::Value& value) = 0;
    // The value still has its producer, if it had one.
    virtual void on_turning_plain(CheckpointStorage& storage, const engine::Value& value,
                                  Verdict reason) = 0;
    // See Note [Access from outside the dispatcher].
    virtual void on_exposed(CheckpointStorage& storage) = 0;
    // The program has dropped a storage.
    virtual void after_release() = 0;
  };

  TrackedStorages(engine::Engine& engine, Ledger& ledger, device::Device& device, HeldInputs& held,
                  RunningKernels& kernels, Listener& listener)
      : engine_(engine), ledger_(ledger), device_(device), held_(held), kernels_(kernels),
        listener_(listener) {}

  // Those of the storage's device. Whoever has one device's holds the lock, and so needs no proof.
  static TrackedStorages& of(const locking::LockProof& /*lock*/, CheckpointStorage& storage) {
    return static_cast<TrackedStorages&>(storage.owner);
  }
  TrackedStorages& owner_of(CheckpointStorage& storage) {
    return static_cast<TrackedStorages&>(storage.owner);
  }

  // Both make the storage resident and plain for good. After keep its history is dropped, and
  // replays read it where it is. After hand_over it may be written: they recompute its old
  // contents. A constant has none, so it is kept, and must be protected as a held input.
  void keep(CheckpointStorage& storage, Verdict reason = Verdict::kKept);
  void hand_over(CheckpointStorage& storage, Verdict reason = Verdict::kKept);
  // Keeps the storages of these live values, in order. It passes over any that is evicted and needs
  // suspended weights.
  void keep_all(const std::vector<engine::Value*>& values, Verdict reason = Verdict::kKept);
  // Keeps a value that the program has dropped, and that history reads.
  void keep_dead(engine::Value& value);

  // The same for resident values that are not being stored. These never free the lock.
  void keep_in_place(engine::Value& value, Verdict reason = Verdict::kKept);
  void hand_over_in_place(engine::Value& value, Verdict reason = Verdict::kKept);

  bool evict(CheckpointStorage& storage);
  std::int64_t evict_all();

 private:
  void on_released(const locking::LockProof& lock, CheckpointStorage& storage) override;
  void on_exposed(const locking::LockProof& /*lock*/, CheckpointStorage& storage) override {
    listener_.on_exposed(storage);
  }
  engine::Value* bring_to_rest(CheckpointStorage& storage, bool will_be_written);

  engine::Engine& engine_;
  Ledger& ledger_;
  device::Device& device_;
  HeldInputs& held_;
  RunningKernels& kernels_;
  Listener& listener_;
};

}  // namespace dtr::runtime
