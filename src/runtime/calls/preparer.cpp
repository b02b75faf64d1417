#include "runtime/calls/preparer.h"

#include "runtime/inputs/unwatched_writes.h"

namespace dtr::runtime {

void Preparer::prepare(OpenCall& open) {
  if (open.at.reads_checkpoints) keep_unmanageable_inputs(open.call, open.at);
  if (gradients_.is_any_waiting() && gradients_.reads_waiting(open.call)) gradients_.keep_waiting();
  prepare_unwatched_writes(open.call, writes_, storages_);
  // Preparing a write can turn further arguments plain, which can change the verdict.
  do {
    // What dropped history held must be gone before room is made, or a simulation evicts otherwise.
    locking::catch_up();
    if (open.is_recorded()) open.verdict = classifier_.classify(open.call, open.at, open.rows);
    if (gradients_.is_any_waiting() && !(open.is_recorded() && open.at.follows_from_gradients))
      gradients_.keep_waiting();
  } while (open.call.info.may_write && prepare_writes(open));
}

// Eviction relies on one engine seeing every use of a storage, in the order of one stream.
void Preparer::keep_unmanageable_inputs(const Call& call, const Circumstances& at) {
  const bool outlasts_call = keeps_using_arguments(call, at);
  for (const Argument& argument : call.tensors) {
    CheckpointStorage* storage = argument.tracked();
    if (storage == nullptr || argument.shape_only) continue;
    if (&storage->owner != &storages_ || outlasts_call) {
      storages_.owner_of(*storage).keep(*storage);
    } else if (argument.is_offloadable()) {
      offloader_.pass_to_stream(*storage->value, at.stream);
    } else if (checkpoint_tensor::Slot::of(*storage->value).stream != at.stream) {
      storages_.keep(*storage);
    }
  }
}

// A recorded write to a checkpoint storage makes a new version of it. For any other write, the old
// contents must be made safe. Returns whether there was such a write left.
bool Preparer::prepare_writes(OpenCall& open) {
  const OperatorInfo& info = open.call.info;
  c10::SmallVector<c10::StorageImpl*, 4> storages;
  c10::SmallVector<c10::StorageImpl*, 4> constants;  // These stay offloadable if they can.
  const bool spares_constants = !open.is_recorded() && !info.has(Quirk::kTakesArguments);
  for (Argument& argument : open.call.tensors) {
    if (!argument.written || argument.write_prepared || argument.storage() == nullptr) continue;
    if (open.is_recorded() && argument.is_recomputable()) continue;
    argument.write_prepared = true;
    argument.was_ours = CheckpointStorage::guarded(argument.storage()) != nullptr;
    (spares_constants && argument.is_offloadable() ? constants : storages)
        .push_back(argument.storage());
  }
  if (!constants.empty()) writes_.before_write(guard_.free_from_history(constants));
  if (storages.empty()) return !constants.empty();
  if (!info.has(Quirk::kOnlyReadsShards)) writes_.note_written(storages);
  writes_.before_write(storages);
  return true;
}

}  // namespace dtr::runtime
