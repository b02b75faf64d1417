#pragma once

#include <functional>

#include "checkpoint_tensor/held_inputs.h"
#include "checkpoint_tensor/slot.h"
#include "runtime/ledger.h"
#include "runtime/offloadables.h"
#include "runtime/placer.h"
#include "runtime/verdict.h"

namespace dtr::runtime {

using checkpoint_tensor::CheckpointStorage;

// One device's checkpoint storages, and the ways in which they leave the engine. Members need the
// lock, and free it for a while if they recompute. All do nothing to a storage that is plain.
class TrackedStorages final : public checkpoint_tensor::StorageOwner {
 public:
  // `placer` may be null. `after_release` is called whenever the program has dropped a storage.
  TrackedStorages(engine::Engine& engine, Ledger& ledger, device::Device& device,
                  checkpoint_tensor::HeldInputs& held, Placer* placer, Offloadables& offloadables,
                  std::function<void()> after_release)
      : engine_(engine),
        ledger_(ledger),
        device_(device),
        held_(held),
        placer_(placer),
        offloadables_(offloadables),
        after_release_(std::move(after_release)) {}

  static TrackedStorages& of(CheckpointStorage& storage) {
    return static_cast<TrackedStorages&>(storage.owner);
  }

  // Both make the storage resident and plain for good. After keep its history is dropped, and
  // replays read it where it is. After hand_over it may be written: they recompute its old
  // contents. A constant has none, so it is kept, and must be protected as a held input.
  void keep(CheckpointStorage& storage);
  void hand_over(CheckpointStorage& storage);
  // Keeps the storages of these live values, in order. It passes over any that is evicted and needs
  // suspended weights.
  void keep_all(const std::vector<engine::Value*>& values, Verdict reason = Verdict::kKept);

  // The same for resident values, without ever freeing the lock or moving a buffer.
  void keep_in_place(engine::Value& value);
  void hand_over_in_place(engine::Value& value);

  bool evict(CheckpointStorage& storage);
  std::int64_t evict_all();

 private:
  void on_released(CheckpointStorage& storage) override;
  void on_exposed(CheckpointStorage& storage) override;
  engine::Value* make_resident(CheckpointStorage& storage);
  void pack_low(engine::Value& value);

  engine::Engine& engine_;
  Ledger& ledger_;
  device::Device& device_;
  checkpoint_tensor::HeldInputs& held_;
  Placer* placer_;
  Offloadables& offloadables_;
  std::function<void()> after_release_;
};

}  // namespace dtr::runtime
