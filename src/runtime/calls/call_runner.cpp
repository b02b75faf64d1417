#include "runtime/calls/call_runner.h"

#include "runtime/calls/accelerated.h"
#include "runtime/calls/first_runs.h"
#include "runtime/inputs/coverage.h"
#include "runtime/inputs/unwatched_writes.h"
#include "runtime/offloading/mapped_files.h"
#include "runtime/scope/interception.h"

namespace dtr::runtime {

engine::Nanos CallRunner::run(OpenCall& open) {
  examine(open);
  // The lock is free during each replay and each wait. If another thread changes an input then, the
  // call starts over.
  for (;;) {
    if (const auto cost = try_to_run(open)) return *cost;
  }
}

std::optional<engine::Nanos> CallRunner::try_to_run(OpenCall& open) {
  Call& call = open.call;
  // 1. Decide whether to record the call, and make safe what it will overwrite.
  prepare(open);

  // 2. Begin its recipe, and recompute and lock its inputs.
  const locking::Interference interference;
  LockedInputs inputs(open, parts_.engine, parts_.ledger, parts_.storages);
  std::optional<Recording> recording;
  if (open.is_recorded()) {
    recording.emplace(parts_, call, open.at, inputs.values());
    if (call.info.may_write && !recording->copy_written_inputs())
      open.verdict = Verdict::kNoRoomForCopy;
    if (!open.is_recorded() || interference.has_happened()) return std::nullopt;
  }
  std::optional<engine::CallByRows> by_rows;
  if (open.rows) by_rows = rows_.prepare(call, open.at, open.rows, open.is_recorded());
  if (open.split)
    open.split.rows = rows_.prepare(call, open.at, open.split.rows, open.is_recorded()).rows;
  if (recording) recording->recipe().block_rows = open.rows.block_rows;
  if (!inputs.restore_and_lock(std::move(by_rows), kernels_)) return std::nullopt;
  if (open.at.stream) await_own_work(call, *open.at.stream);
  renew_backward_on_this_thread();
  inputs.grant_to_kernel();
  // A changed input must be reported before a wrong value is read; see Note [Checking inputs].
  const bool is_checked_now = !parts_.checks.is_idle() && reads_back(call);
  if (is_checked_now) parts_.checks.flush();

  // 3. Run PyTorch's kernel, without the lock. An allocation that would pass the limit comes back
  // to Limiter::admit, by way of the device's allocator, and that evicts.
  Recording* const recording_or_null = recording ? &*recording : nullptr;
  FirstRun run = inputs.choose_way() == engine::Way::kWhole
                     ? run_whole(call, open.at, recording_or_null, parts_.scopes.settings())
                     : run_by_rows(open, inputs, recording_or_null, replayer_);

  // 4. Turn the results into checkpoint tensors, if the verdict still allows it.
  const engine::Nanos cost = finisher_.finish(open, inputs, recording_or_null, run);
  if (is_checked_now) parts_.checks.throw_if_changed();
  return cost;
}

// Finds out what stays true even if the call starts over.
void CallRunner::examine(OpenCall& open) {
  const Call& call = open.call;
  const bool outlasts_call = keeps_using_arguments(call, open.at);
  for (const Argument& argument : call.tensors) {
    if (argument.shape_only) continue;
    if (argument.tracked() == nullptr && argument.is_on(open.at.device) &&
        !is_read_from_a_file(argument, parts_.scopes.settings())) {
      parts_.limiter.notice(*argument.storage(), call.info.name);
    }
    CheckpointStorage* ours = outlasts_call ? CheckpointStorage::from(argument.storage()) : nullptr;
    // The source of set_ only gains a holder, and holders can be counted.
    const bool is_source = is_set(call) && !open.at.capturing && call.tensors[1].storage() == ours;
    if (ours != nullptr && !is_source) ours->is_taken = true;
  }
  open.at.min_bytes = find_min_bytes(open);
  open.at.follows_from_gradients = parts_.gradients.does_follow(call, open.at);
  if (open.at.follows_from_gradients && call.info.may_write)
    parts_.gradients.mark_writes(call, open.at);
  if (call.info.row_rule == nullptr) return;
  const RowPlanner::Ways ways = rows_.describe(call, open.at);
  open.rows = ways.rows;
  open.split = ways.split;
  if (open.rows.waits) open.at.min_bytes = 1;  // Even a scalar's gradient rides along.
}

// On an accelerator, a bias that autocast has cast is cheaper to record than to check as a plain
// input, which takes a kernel.
Bytes CallRunner::find_min_bytes(const OpenCall& open) const {
  const Bytes usual = std::max<Bytes>(parts_.limiter.min_bytes(), 1);
  if (!open.call.info.has(Quirk::kCasts) || !open.at.stream || parts_.scopes.settings().min_bytes ||
      open.call.tensors.empty())
    return usual;
  const Argument& source = open.call.tensors.front();
  const bool is_small_weight = operators::is_ordinary(source.impl()) &&
                               source.storage_bytes() < 2 * usual &&
                               parts_.roles.is_weight(source.tensor());
  return is_small_weight ? SmallResults::kLoweredMinBytes : usual;
}

// Gives the call its verdict, and makes it safe for its kernel to use and write its arguments. It
// may recompute, and so free the lock.
void CallRunner::prepare(OpenCall& open) {
  if (open.at.reads_checkpoints) keep_unmanageable_inputs(open.call, open.at);
  if (parts_.gradients.is_any_waiting() && parts_.gradients.reads_waiting(open.call))
    parts_.gradients.keep_waiting();
  prepare_unwatched_writes(open.call, writes_, parts_.storages);
  // Preparing a write can turn further arguments plain, which can change the verdict.
  do {
    // What dropped history held must be gone before room is made, or a simulation evicts otherwise.
    locking::catch_up();
    if (open.is_recorded()) open.verdict = classifier_.classify(open.call, open.at, open.rows);
    if (parts_.gradients.is_any_waiting() &&
        !(open.is_recorded() && open.at.follows_from_gradients))
      parts_.gradients.keep_waiting();
  } while (open.call.info.may_write && prepare_writes(open));
}

// Eviction relies on one engine seeing every use of a storage, in the order of one stream.
void CallRunner::keep_unmanageable_inputs(const Call& call, const Circumstances& at) {
  const bool outlasts_call = keeps_using_arguments(call, at);
  for (const Argument& argument : call.tensors) {
    CheckpointStorage* storage = argument.tracked();
    if (storage == nullptr || argument.shape_only) continue;
    if (&storage->owner != &parts_.storages || outlasts_call) {
      parts_.storages.owner_of(*storage).keep(*storage);
    } else if (argument.is_offloadable()) {
      offloader_.pass_to_stream(*storage->value, at.stream);
    } else if (Slot::of(*storage->value).stream != at.stream) {
      parts_.storages.keep(*storage);
    }
  }
}

// A recorded write to a checkpoint storage makes a new version of it. For any other write, the old
// contents must be made safe. Returns whether there was such a write left.
bool CallRunner::prepare_writes(OpenCall& open) {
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
