#include "runtime/inputs/writes.h"

#include "checkpoint_tensor/exposure.h"

namespace dtr::runtime {

void Writes::before_write(Storages written, Verdict reason) {
  if (written.empty()) return;
  c10::SmallVector<c10::StorageImpl*, 4> storages;
  for (c10::StorageImpl* storage : written) {
    storages.push_back(storage);
    c10::StorageImpl& whole = checkpoint_tensor::whole_storage_of(*storage);
    if (&whole != storage) storages.push_back(&whole);
  }
  for (InputGuard* guard : guards_) {
    for (c10::StorageImpl* storage : storages) guard->hand_over(*storage);
  }
  for (InputGuard* guard : guards_) guard->protect_history(storages, reason);
}

void Writes::before_outside_write(c10::StorageImpl& storage, Verdict reason) {
  const std::array written{&storage};
  // Listed as a kernel, the write also spoils those that begin while the lock is free.
  RunningKernel writer(kernels_, RunningKernels::Kind::kFirstRun);
  writer.add(&storage, /*written=*/true);
  note_written(written);
  before_write(written, reason);
}

void Writes::after_unseen_write(c10::StorageImpl& storage) {
  for (InputGuard* guard : guards_) guard->note_lost(storage);
  before_outside_write(storage);
}

void Writes::note_written(Storages storages) {
  if (unwritten_.empty()) return;
  for (const c10::StorageImpl* storage : storages) unwritten_.erase(storage);
}

}  // namespace dtr::runtime
