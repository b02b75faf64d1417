#include "overloads/offloading.h"

#include <algorithm>
#include <array>
#include <thread>

#include "checkpoint_tensor/byte_range.h"
#include "overloads/attribution.h"
#include "runtime/origins.h"

namespace dtr::overloads {
namespace {

using Prospect = CheckpointStorage::Prospect;
using runtime::Verdict;

bool awaits_reader(const Argument& argument) {
  const CheckpointStorage* storage = CheckpointStorage::from(argument.storage());
  return storage != nullptr && storage->prospect == Prospect::kOnceRead && !argument.shape_only;
}

// These only fill their first argument, so a program that reads it has waited for them. A broadcast
// is not among them, as its sender may read at once.
bool fills_first_argument(std::string_view name) {
  constexpr auto kCollectives = std::to_array<std::string_view>(
      {"c10d::allreduce_", "c10d::allgather_", "c10d::_allgather_base_", "c10d::reduce_scatter_",
       "c10d::_reduce_scatter_base_", "c10d::alltoall_", "c10d::recv_"});
  return std::ranges::any_of(kCollectives,
                             [&](std::string_view start) { return name.starts_with(start); });
}

void adopt_when_collective_ends(const Call& call, runtime::Runtime& runtime) {
  for (const Argument& argument : call.tensors) {
    if (!argument.was_ours || argument.place.argument != 0) continue;
    const bool is_whole =
        argument.impl().is_contiguous() &&
        checkpoint_tensor::ByteRange::viewed_by(argument.impl()).size() == argument.storage_bytes();
    if (is_whole)
      runtime.offloadables().adopt_once_read(*CheckpointStorage::from(argument.storage()));
  }
}

void adopt_result_of_functional_collective(const Argument& result, runtime::Runtime& runtime) {
  const runtime::Origin* origin = runtime::Origins::instance().find(result.storage());
  if (origin == nullptr || origin->reason != Verdict::kSharesStorages) return;
  // gloo's threads let go of their views of it a moment after they have said that it is ready.
  constexpr int kMostNaps = 10;
  for (int naps = 0; naps < kMostNaps && result.is_on(c10::kCPU) &&
                     checkpoint_tensor::holders(*result.storage()) > 1;
       ++naps) {
    const locking::Unlocked unlocked;
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  runtime.offloadables().adopt_in_place(result.impl());
}

}  // namespace

void adopt_awaited_arguments(const Call& call, runtime::Runtime& runtime) {
  const bool hides_its_work = call.info.has(kTakesArguments) || call.info.has(kKeepsArguments);
  for (const Argument& argument : call.tensors) {
    if (!awaits_reader(argument) || !argument.is_on(runtime.device().id())) continue;
    CheckpointStorage& storage = *CheckpointStorage::from(argument.storage());
    if (hides_its_work || runtime.device().is_capturing()) {
      storage.prospect = Prospect::kNone;
    } else if (call.info.trusted) {
      runtime.offloadables().adopt(storage);
    }
  }
}

void note_taken_arguments(const Call& call) {
  for (const Argument& argument : call.tensors) {
    CheckpointStorage* storage = CheckpointStorage::from(argument.storage());
    if (storage != nullptr && !argument.shape_only) storage->is_taken = true;
  }
}

bool offloads_results(const Call& call, const Circumstances& circumstances, Verdict verdict) {
  runtime::Runtime& runtime = circumstances.runtime;
  if (!runtime.engine().link().is_open()) return false;
  switch (verdict) {
    case Verdict::kUpdate:
      return runtime.offloadables().expects_optimizer_state &&
             runtime.steps().phase() == runtime::StepTracker::Phase::kUpdate &&
             makes_optimizer_state(call);
    case Verdict::kSharesStorages:
      return fills_first_argument(call.info.name) ||
             call.info.name == "_c10d_functional::wait_tensor";
    case Verdict::kTunedConvolution:
    case Verdict::kHiddenState:
    case Verdict::kCustomOperator:
    case Verdict::kOpaqueArgument:
    case Verdict::kNondeterministic:
    case Verdict::kSpecialTensor:
    case Verdict::kOtherDevice:
    case Verdict::kWritesPlainTensor:
    case Verdict::kExposedInput:
    case Verdict::kNoRoomForCopy:
    case Verdict::kFellBack:
      return true;
    default:
      return false;
  }
}

void make_results_offloadable(const Call& call, const Circumstances& circumstances,
                              const NewResults& found, std::span<c10::IValue> results) {
  runtime::Runtime& runtime = circumstances.runtime;
  if (fills_first_argument(call.info.name)) return adopt_when_collective_ends(call, runtime);
  if (call.info.has(kTakesArguments)) {
    if (!call.tensors.empty()) adopt_result_of_functional_collective(call.tensors.front(), runtime);
    return;
  }
  const auto take_up = [&](CheckpointStorage& storage) {
    // A custom kernel may still be writing it on a stream of its own.
    if (circumstances.stream && !call.info.trusted)
      return runtime.offloadables().adopt_once_read(storage);
    runtime.offloadables().adopt(storage);
  };
  for (const Argument& argument : call.tensors) {
    if (!argument.is_on(circumstances.device)) continue;
    if (awaits_reader(argument)) {
      runtime.offloadables().adopt(*CheckpointStorage::from(argument.storage()));
    } else if (CheckpointStorage* storage = CheckpointStorage::from(argument.storage());
               argument.was_ours && storage != nullptr && storage->prospect == Prospect::kNone) {
      take_up(*storage);
    }
  }
  for (const NewResult& result : found.adoptable) {
    const c10::StorageImpl& old = *checkpoint_tensor::peek_storage(*result.impl);
    const runtime::Origin* noted = runtime::Origins::instance().find(&old);
    const runtime::Origin origin = noted != nullptr ? *noted : runtime::Origin();
    // The result holds the storage, and a further reference would look like a stranger's.
    CheckpointStorage& storage = *adopt(result, results, runtime.storages()).get();
    runtime::Origins::instance().note(storage, origin);
    take_up(storage);
  }
}

}  // namespace dtr::overloads
