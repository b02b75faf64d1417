// Saves what one device's replays need of a storage that is about to be written. See
// Note [Held inputs].
#pragma once

#include "runtime/inputs/input_checks.h"
#include "runtime/limit/limiter.h"

namespace dtr::runtime {

// Members may free the lock.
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

}  // namespace dtr::runtime
