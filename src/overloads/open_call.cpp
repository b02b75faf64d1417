#include "overloads/open_call.h"

#include "checkpoint_tensor/write_watch.h"
#include "overloads/accelerated.h"
#include "overloads/attribution.h"
#include "overloads/by_rows.h"
#include "overloads/call_costs.h"
#include "overloads/gradients.h"
#include "overloads/offloading.h"
#include "overloads/view.h"
#include "runtime/convolutions.h"
#include "runtime/modules.h"
#include "runtime/suspension.h"
#include "runtime/writes.h"

namespace dtr::overloads {

using runtime::TrackedStorages;

void OpenCall::prepare() {
  enter();
  if (circumstances_.capturing || call_.info.has(kKeepsArguments)) note_taken_arguments(call_);
  if (call_.info.row_rule != nullptr) rows_ = describe_rows(call_, circumstances_);
  // While the lock was free, another thread may have changed an input. Then all is done again.
  for (;;) {
    if (circumstances_.reads_checkpoints) keep_unmanageable_inputs();
    if (!checkpoint_tensor::kCanWatchWrites) prepare_unwatched_writes();
    classify_and_prepare_writes();
    lock_inputs();
    if (are_inputs_current()) break;
    unlock_inputs();
  }
  if (const auto& stream = circumstances_.stream) {
    await_own_work(call_, circumstances_, *stream);
  }
  runtime::renew_backward_on_this_thread();
  call_.tensors.grant();
  if (!call_.info.trusted) call_.tensors.watch_granted();
  if (by_rows_ && by_rows_->way == engine::Way::kBornEvicted) return;  // Nothing is written now.
  if (call_.info.may_write || !call_.info.trusted) begin_overwriting();
  stage_ = Stage::kKernelMayRun;
}

FirstRun OpenCall::run() {
  Recording* const recording = recording_ ? &*recording_ : nullptr;
  if (by_rows_) {
    runtime_.ledger().begin_tiles(inputs_, call_.info.name, *by_rows_);
    way_ = by_rows_->way;
  }
  if (!by_rows_ || way_ == engine::Way::kWhole) return run_kernel(call_, circumstances_, recording);
  FirstRun run = run_by_rows(call_, circumstances_, *by_rows_, inputs_, recording, running_);
  end_tiles(/*has_run=*/true);
  return run;
}

void OpenCall::end_tiles(bool has_run) {
  if (by_rows_) runtime_.ledger().end_tiles(*by_rows_, has_run);
}

void OpenCall::enter() {
  for (const Argument& argument : call_.tensors) {
    if (argument.storage() != nullptr && !argument.shape_only) {
      running_.add(argument.storage(), argument.written);
    }
  }
  stage_ = Stage::kEntered;
  runtime::AutogradPosition position = circumstances_.position;
  if (runtime_.steps().awaits_forward() && !position.in_backward)
    position.weight = weight_of_layer(call_);
  runtime_.enter(position, circumstances_.reads_checkpoints);
  for (const Argument& argument : call_.tensors) {
    if (!argument.shape_only && argument.tracked() == nullptr &&
        argument.is_on(circumstances_.device)) {
      runtime_.limiter().notice(*argument.storage(), call_.info.name);
    }
  }
  from_gradients_ = follows_from_gradients(call_, circumstances_);
  if (from_gradients_ && call_.info.may_write) mark_writes_as_from_gradients(call_, circumstances_);
}

// Eviction relies on one engine seeing every use of a storage, in the order of one stream.
void OpenCall::keep_unmanageable_inputs() {
  for (const Argument& argument : call_.tensors) {
    CheckpointStorage* storage = argument.tracked();
    if (storage == nullptr || argument.shape_only) continue;
    if (&storage->owner != &runtime_.storages() || circumstances_.capturing ||
        call_.info.has(kKeepsArguments)) {
      TrackedStorages::of(*storage).keep(*storage);
    } else if (argument.is_offloadable()) {
      runtime_.offloader().pass_to_stream(*storage->value, circumstances_.stream);
    } else if (checkpoint_tensor::Slot::of(*storage->value).stream != circumstances_.stream) {
      runtime_.storages().keep(*storage);
    }
  }
}

// Stands in for watching storages: for tensors whose version moves without a write to their data,
// and for blank ones that a custom operator may be about to fill without saying so.
void OpenCall::prepare_unwatched_writes() {
  for (const Argument& argument : call_.tensors) {
    if (!call_.info.trusted && argument.is_recomputable() &&
        argument.tracked()->value.load()->producer->inputs.empty()) {
      TrackedStorages::of(*argument.tracked()).hand_over(*argument.tracked());
    }
    if (argument.written && checkpoint_tensor::has_left_its_base(argument.tensor())) {
      before_version_moves(*argument.tensor()._base().unsafeGetTensorImpl());
    }
  }
  if (call_.info.has(kKeepsArguments) && call_.info.name.starts_with("aten::set_")) {
    before_version_moves(call_.tensors.front().impl());
  }
}

// A recorded write to a checkpoint storage makes a new version of it. Any other write needs the old
// contents made safe, which can turn further arguments plain: hence the loop.
void OpenCall::classify_and_prepare_writes() {
  for (;;) {
    // What dropped history held must be gone before room is made, or a simulation evicts otherwise.
    locking::catch_up();
    if (verdict_ == Verdict::kRecorded)
      verdict_ = classify(call_, circumstances_, from_gradients_, rows_);
    if (!call_.info.may_write) return;
    c10::SmallVector<c10::StorageImpl*, 4> storages;
    c10::SmallVector<c10::StorageImpl*, 4> constants;
    const bool spares_constants =
        verdict_ != Verdict::kRecorded && !call_.info.has(kTakesArguments);
    for (Argument& argument : call_.tensors) {
      if (!argument.written || argument.write_prepared || argument.storage() == nullptr) continue;
      if (verdict_ == Verdict::kRecorded && argument.is_recomputable()) continue;
      argument.write_prepared = true;
      argument.was_ours = CheckpointStorage::guarded(argument.storage()) != nullptr;
      (spares_constants && argument.is_offloadable() ? constants : storages)
          .push_back(argument.storage());
    }
    if (storages.empty() && constants.empty()) return;
    if (!constants.empty()) runtime::before_write_in_place(runtime_, constants);
    if (storages.empty()) continue;
    runtime::note_writes_since_gathers(storages, call_.info.name);
    runtime::before_write(storages);
  }
}

void OpenCall::lock_inputs() {
  for (Argument& argument : call_.tensors) {
    CheckpointStorage* storage = argument.tracked();
    if (storage == nullptr || argument.shape_only) continue;
    std::size_t& index = storage->input_hint;
    if (index >= inputs_.size() || inputs_[index] != storage->value) {
      index = inputs_.size();
      inputs_.push_back(storage->value);
    }
    argument.input = static_cast<int>(index);
  }
  if (verdict_ == Verdict::kRecorded) {
    Recording& recording = recording_.emplace(call_, circumstances_, inputs_);
    if (call_.info.may_write && !recording.copy_written_inputs())
      verdict_ = Verdict::kNoRoomForCopy;
  }
  if (rows_) by_rows_ = prepare_rows(call_, circumstances_, rows_, verdict_ == Verdict::kRecorded);
  if (by_rows_ && std::cmp_greater_equal(by_rows_->overwrites, inputs_.size()))
    by_rows_->overwrites = -1;
  runtime_.ledger().begin_call(inputs_,
                               circumstances_.capturing ? engine::kUnforeseen : call_.info.name,
                               by_rows_ ? &*by_rows_ : nullptr);
  stage_ = Stage::kInputsLocked;
}

// Also waits for the replays that read what the kernel will overwrite.
bool OpenCall::are_inputs_current() {
  if (recording_ && verdict_ != Verdict::kRecorded) return false;
  if (inputs_.empty()) return true;
  if (call_.info.may_write) {
    c10::SmallVector<c10::StorageImpl*, 4> written;
    for (const Argument& argument : call_.tensors) {
      if (argument.written && argument.tracked() != nullptr) written.push_back(argument.storage());
    }
    runtime::RunningKernel::await_replays(written);
  }
  return std::ranges::all_of(call_.tensors, [&](const Argument& argument) {
    if (argument.input < 0 || std::cmp_greater_equal(argument.input, inputs_.size())) return true;
    const CheckpointStorage* storage = argument.tracked();
    return storage != nullptr && storage->value == inputs_[argument.input];
  });
}

void OpenCall::unlock_inputs() {
  recording_.reset();
  end_tiles(/*has_run=*/false);
  runtime_.ledger().abandon_call(inputs_);
  stage_ = Stage::kEntered;
  inputs_.clear();
  for (Argument& argument : call_.tensors) argument.input = -1;
}

void OpenCall::begin_overwriting() {
  for (const Argument& argument : call_.tensors) {
    // Where its write would not be seen, a custom kernel must not leave a stale copy behind.
    const bool may_be_written = !checkpoint_tensor::kCanWatchWrites && !call_.info.trusted &&
                                argument.input >= 0 && argument.is_offloadable();
    if (argument.is_overwritten() || may_be_written) {
      runtime_.ledger().begin_overwrite(*inputs_[argument.input]);
    }
  }
}

void OpenCall::finish(FirstRun& run) {
  wrap_aliases(run.results);
  const bool is_born_evicted = way_ == engine::Way::kBornEvicted;
  const NewResults found =
      find_new_results(call_, circumstances_, run.results,
                       {.adopts = recording_ || offloads_results(call_, circumstances_, verdict_),
                        .are_from_gradients = from_gradients_,
                        .are_born_evicted = is_born_evicted});
  if (circumstances_.capturing) note_graph_writes(call_, run.results, runtime_.device());
  runtime_.limiter().count_overshoot();
  if (recording_ && !is_born_evicted) {
    verdict_ = running_.is_spoiled() ? Verdict::kConcurrentWrite
               : run.fell_back       ? Verdict::kFellBack
                                     : recording_->review(found);
  }
  attribute_results(call_, runtime_, found, verdict_, recording_.has_value());

  // Reused, so that its vectors allocate nothing. The lock is not freed while it is in use.
  static auto& info = *new engine::CallInfo;
  info.name = call_.info.name;
  info.signature = circumstances_.signature;
  const engine::Nanos cost = info.cost = learn_cost(call_, circumstances_, run, found.bytes);
  info.module = runtime::this_threads_module().label;
  info.replay_scratch = 0;
  info.rows = by_rows_ ? by_rows_->rows : engine::RowInfo();
  info.untracked_results = found.bytes;
  if (runtime_.engine().is_traced()) call_.tensors.list_plain(info.constant_positions);

  if (recording_ && verdict_ == Verdict::kRecorded) {
    complete(*recording_, found, run, info);
  } else {
    runtime_.ledger().end_call(inputs_, {}, info, {}, nullptr, way_ == engine::Way::kWhole);
    stage_ = Stage::kEnded;
    hand_over_written();
    if (call_.info.may_write) attribute_writes(call_, verdict_);
    if (offloads_results(call_, circumstances_, verdict_)) {
      running_.end();
      make_results_offloadable(call_, circumstances_, found, run.results);
    } else {
      pack_low(found);
    }
  }
  runtime_.census().after_call(cost);
}

void OpenCall::complete(Recording& recording, const NewResults& found, FirstRun& run,
                        engine::CallInfo& info) {
  const int gradient_depth = from_gradients_ ? gradient_depth_of(call_) : 0;
  if (gradient_depth > 0) runtime_.note_recorded_gradient();
  recording.complete(found, run.results, info, way_, gradient_depth);
  stage_ = Stage::kEnded;
  recording.copy_exposed_inputs();
}

// These were placed as if they would be movable; see Note [A full card].
void OpenCall::pack_low(const NewResults& unadopted) {
  if (!circumstances_.stream) return;
  for (const NewResult& result : unadopted.adoptable) {
    c10::StorageImpl& storage = *checkpoint_tensor::peek_storage(*result.impl);
    runtime_.placer()->pack_low(storage._mutable_data_ptr_no_checks(), result.bytes());
  }
}

void OpenCall::hand_over_written() {
  for (const Argument& argument : call_.tensors) {
    if (!argument.is_overwritten()) continue;
    engine::Value* value = argument.granted->value;
    if (value == nullptr) continue;
    const bool stays =
        value->offloadable && std::cmp_equal(value->bytes, argument.granted->nbytes());
    if (!stays) runtime_.storages().hand_over_in_place(*value);
  }
}

OpenCall::~OpenCall() {
  if (stage_ == Stage::kNew) return;
  if (stage_ == Stage::kInputsLocked || stage_ == Stage::kKernelMayRun) {
    end_tiles(/*has_run=*/false);
    runtime_.ledger().abandon_call(inputs_);
  }
  if (stage_ != Stage::kEnded) runtime_.steps().on_failure();
  if (stage_ == Stage::kKernelMayRun) hand_over_written();  // The kernel may have got halfway.
  call_.tensors.revoke();
  recording_.reset();
  runtime_.leave();
}

}  // namespace dtr::overloads
