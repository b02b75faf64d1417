// What comes before a storage is written; see Note [Held inputs].
#pragma once

#include <list>

#include "runtime/inputs/input_checks.h"
#include "runtime/limit/limiter.h"

namespace dtr::runtime {

// Saves what one device's replays need of such a storage. Members may free the lock.
class InputGuard {
 public:
  InputGuard(engine::Engine& engine, device::Device& device, HeldInputs& held,
             RunningKernels& kernels, TrackedStorages& storages, Limiter& limiter,
             InputChecks& checks)
      : engine_(engine), device_(device), held_(held), kernels_(kernels), storages_(storages),
        limiter_(limiter), checks_(checks) {}

  // Makes it plain, if it is a checkpoint storage of this device.
  void hand_over(c10::StorageImpl& written);
  // For plain storages. Either their old bytes are copied, or what was computed from them is kept,
  // for this `reason`.
  void protect_history(Storages storages, Verdict reason);
  // For offloadable constants: keeps what was computed from them. Returns those that history still
  // reads even so, which must turn plain.
  c10::SmallVector<c10::StorageImpl*, 4> free_from_history(Storages constants);
  // The storage has been written already.
  void note_lost(const c10::StorageImpl& storage) { held_.note_lost(&storage); }

 private:
  std::vector<engine::Value*> find_held(Storages storages);
  std::vector<engine::Value*> find_dependents_to_keep(std::vector<engine::Value*> written) const;
  void keep_sources_of_split_results(c10::function_ref<std::vector<engine::Value*>()> find_written);
  void copy_or_keep(Storages storages, Verdict reason);
  bool is_copying_better(const std::vector<engine::Value*>& written);

  engine::Engine& engine_;
  device::Device& device_;
  HeldInputs& held_;
  RunningKernels& kernels_;
  TrackedStorages& storages_;
  Limiter& limiter_;
  InputChecks& checks_;
};

// Makes it safe to change a storage, on whatever device, in a way that is not recorded. Members may
// free the lock. A `reason` is that of the results which are kept for the write.
class Writes {
 public:
  explicit Writes(RunningKernels& kernels) : kernels_(kernels) {}
  void add_device(InputGuard& guard) { guards_.push_back(&guard); }

  // For a call of ours.
  void before_write(Storages written, Verdict reason = Verdict::kKept);
  // For a write that is no call of ours, so that no running first run knows of it yet.
  void before_outside_write(c10::StorageImpl& storage, Verdict reason = Verdict::kKept);
  // For one that has happened already. Replays that need the old bytes will fail.
  void after_unseen_write(c10::StorageImpl& storage);

  // Remembers whether these storages are written from now on; see Note [Suspended weights].
  void watch(Storages storages) { unwritten_.insert(storages.begin(), storages.end()); }
  void note_written(Storages storages);
  bool is_unwritten(const c10::StorageImpl* storage) const {
    return unwritten_.count(storage) != 0;
  }

 private:
  RunningKernels& kernels_;
  std::list<InputGuard*> guards_;  // Another thread may add one while this one walks the list.
  ska::flat_hash_set<const c10::StorageImpl*> unwritten_;  // Keys may be stale.
};

}  // namespace dtr::runtime
