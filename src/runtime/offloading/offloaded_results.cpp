#include "runtime/offloading/offloaded_results.h"

#include <thread>

namespace dtr::runtime {
namespace {

using Offloadable = CheckpointStorage::Offloadable;

bool awaits_reader(const Argument& argument) {
  const CheckpointStorage* storage = CheckpointStorage::from(argument.storage());
  return storage != nullptr && storage->becomes_offloadable == Offloadable::kOnceRead &&
         !argument.shape_only;
}

}  // namespace

void OffloadedResults::convert_once_read(CheckpointStorage& storage) {
  if (storage.value != nullptr || storage.becomes_offloadable != Offloadable::kNever) return;
  storage.becomes_offloadable = Offloadable::kOnceRead;
  storage.offloading_thread = std::this_thread::get_id();
  may_any_await_a_reader_ = true;
}

void OffloadedResults::note_unconverted(const Call& call, const NewResults& found) {
  if (!call.info.has(Quirk::kTakesArguments) || !engine_.link().is_open()) return;
  for (const NewResult& result : found.others) of_collectives_.insert(*result.storage);
  for (const Argument& argument : call.tensors) {
    if (argument.was_ours) of_collectives_.insert(*argument.storage());
  }
}

void OffloadedResults::after_collective_begins(const Call& call) {
  for (const Argument& argument : call.tensors) {
    if (!argument.was_ours || argument.place.argument != 0) continue;
    const bool is_whole =
        argument.impl().is_contiguous() &&
        checkpoint_tensor::ByteRange::viewed_by(argument.impl()).size() == argument.storage_bytes();
    if (is_whole) convert_once_read(*CheckpointStorage::from(argument.storage()));
  }
}

void OffloadedResults::after_collective_ends(const Argument& result) {
  if (!of_collectives_.contains(result.storage())) return;
  // gloo's threads let go of their views of it a moment after they have said that it is ready.
  constexpr int kMostNaps = 10;
  for (int naps = 0; naps < kMostNaps && result.is_on(c10::kCPU) &&
                     checkpoint_tensor::holders(*result.storage()) > 1;
       ++naps) {
    const locking::Unlocked unlocked;
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  offloadables_.convert_in_place(result.impl());
}

void OffloadedResults::convert_awaiting_arguments(const Call& call) {
  for (const Argument& argument : call.tensors) {
    if (!awaits_reader(argument) || !argument.is_on(device_.id())) continue;
    CheckpointStorage& storage = *CheckpointStorage::from(argument.storage());
    if (call.info.outlasts_its_call() || device_.is_capturing()) {
      storage.becomes_offloadable = Offloadable::kNever;
    } else if (call.info.trusted) {
      offloadables_.convert(storage);
    }
  }
}

bool OffloadedResults::applies_to(const Call& call, Verdict verdict) const {
  if (!engine_.link().is_open()) return false;
  switch (verdict) {
    case Verdict::kSharesStorages:
      return call.info.has(Quirk::kFillsFirstArgument) || call.info.has(Quirk::kAwaitsCollective);
    case Verdict::kTunedConvolution:
    case Verdict::kHiddenState:
    case Verdict::kCustomOperator:
    case Verdict::kOpaqueArgument:
    case Verdict::kNondeterministic:
    case Verdict::kSpecialTensor:
    case Verdict::kOtherDevice:
    case Verdict::kWritesPlainTensor:
    case Verdict::kExposedInput:
    case Verdict::kLargeInput:
    case Verdict::kNoRoomForCopy:
    case Verdict::kFellBack:
      return true;
    default:
      return false;
  }
}

void OffloadedResults::convert(const Call& call, const Circumstances& at, NewResults& found,
                               std::span<c10::IValue> results) {
  if (call.info.has(Quirk::kFillsFirstArgument)) return after_collective_begins(call);
  if (call.info.has(Quirk::kTakesArguments)) {
    if (!call.tensors.empty()) after_collective_ends(call.tensors.front());
    return;
  }
  const auto take_up = [&](CheckpointStorage& storage) {
    // A custom kernel may still be writing it on a stream of its own.
    if (at.stream && !call.info.trusted) return convert_once_read(storage);
    offloadables_.convert(storage);
  };
  for (const Argument& argument : call.tensors) {
    if (!argument.is_on(at.device)) continue;
    if (awaits_reader(argument)) {
      offloadables_.convert(*CheckpointStorage::from(argument.storage()));
    } else if (CheckpointStorage* storage = CheckpointStorage::from(argument.storage());
               argument.was_ours && storage != nullptr &&
               storage->becomes_offloadable == Offloadable::kNever) {
      take_up(*storage);
    }
  }
  for (NewResult& result : found.trackable) {
    // The result holds the storage, and a further reference would look like a stranger's.
    CheckpointStorage& storage = *make_checkpoint_tensor(result, results, storages_).get();
    result.storage = &storage;
    take_up(storage);
  }
}

}  // namespace dtr::runtime
