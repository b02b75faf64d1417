// Before torch 2.13, a storage cannot tell us when somebody takes a pointer to write it. There we
// must expect a write wherever one could follow, and HeldInputs compares versions to find the rest.
// With a newer torch, nothing here does anything.
#pragma once

#include "checkpoint_tensor/write_watch.h"
#include "runtime/inputs/writes.h"
#include "runtime/scope/circumstances.h"

namespace dtr::runtime {

using checkpoint_tensor::kCanWatchWrites;

// The program is getting the storage's address.
inline void before_address_leaves(Writes& writes, c10::StorageImpl& storage) {
  if (!kCanWatchWrites) writes.before_outside_write(storage);
}

// A change of layout or of storage moves a tensor's version, though it writes no data. That would
// look like an unseen write, so the data is made safe as for a real one.
inline void before_version_moves(Writes& writes, const c10::TensorImpl& tensor) {
  c10::StorageImpl* storage = checkpoint_tensor::peek_storage(tensor);
  if (storage != nullptr && CheckpointStorage::tracked(storage) == nullptr)
    before_address_leaves(writes, *storage);
}

// A custom operator may write an argument without saying so.
inline bool may_write_unseen(const Call& call) { return !kCanWatchWrites && !call.info.trusted; }

inline void prepare_unwatched_writes(const Call& call, Writes& writes, TrackedStorages& storages) {
  if (kCanWatchWrites) return;
  for (const Argument& argument : call.tensors) {
    // Such an operator is most likely to fill a tensor that was made from nothing.
    if (may_write_unseen(call) && argument.is_recomputable() &&
        argument.tracked()->value.load()->producer->inputs.empty()) {
      storages.owner_of(*argument.tracked()).hand_over(*argument.tracked());
    }
    if (argument.written && checkpoint_tensor::has_left_its_base(argument.tensor())) {
      before_version_moves(writes, *argument.tensor()._base().unsafeGetTensorImpl());
    }
  }
  if (call.info.has(Quirk::kSetsStorage) && call.info.is_mutable)
    before_version_moves(writes, call.tensors.front().impl());
}

}  // namespace dtr::runtime
