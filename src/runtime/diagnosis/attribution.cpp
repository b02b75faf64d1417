#include "runtime/diagnosis/attribution.h"

#include "replay/recipe.h"
#include "runtime/offloading/model_state.h"
#include "runtime/scope/modules.h"

namespace dtr::runtime {
namespace {

Origin origin_of(const Call& call, Verdict verdict) {
  if (verdict == Verdict::kGradient) return {MemoryKind::kGradients};
  if (verdict == Verdict::kUpdate)
    return {makes_optimizer_state(call) ? MemoryKind::kOptimizerState : MemoryKind::kWorkspace};
  return {.reason = verdict, .module = this_threads_module().label, .op = call.info.name};
}

}  // namespace

void Attribution::note_results(const Call& call, const Circumstances& at, const NewResults& found,
                               Verdict verdict, bool was_recording) {
  constexpr Bytes kLeastBytesWorthNoting = 128;
  const auto note = [&](const NewResult& result, Verdict reason) {
    if (verdict != Verdict::kGradient && verdict != Verdict::kUpdate)
      advisor_.note_result(result.bytes, result.product_rows);
    if (reason == Verdict::kRecorded || result.bytes < kLeastBytesWorthNoting) return;
    // A custom operator may return a storage that is older than the call.
    if (!call.info.is_builtin) origins_.erase(result.storage);
    origins_.insert(*result.storage, origin_of(call, reason));
  };
  for (const NewResult& result : found.trackable) note(result, verdict);
  for (const NewResult& result : found.others) {
    note(result, !was_recording                ? verdict
                 : result.bytes < at.min_bytes ? Verdict::kSmall
                                               : Verdict::kSpecialTensor);
  }
}

void Attribution::note_turned_plain(CheckpointStorage& storage, const engine::Value& value,
                                    Verdict reason) {
  if (reason == Verdict::kGradient) return origins_.insert(storage, {MemoryKind::kGradients});
  if (value.producer != nullptr)
    origins_.note(storage) = {.module = replay::Recipe::of(*value.producer).module};
  Origin* origin = origins_.find(&storage);
  // A constant stays for the reason that it could not be recomputed, unless there is a better one.
  if (origin == nullptr || (value.producer == nullptr && reason == Verdict::kKept)) return;
  origin->reason = reason;
  if (reason == Verdict::kAddressTaken && !this_threads_module().label.empty())
    origin->module = this_threads_module().label;
}

void Attribution::note_writes(const Call& call, Verdict verdict) {
  for (const Argument& argument : call.tensors) {
    if (!argument.written || CheckpointStorage::from(argument.storage()) == nullptr) continue;
    Origin* origin = origins_.find(argument.storage());
    if (origin != nullptr && origin->reason == Verdict::kKept && verdict != Verdict::kSmall)
      *origin = origin_of(call, verdict);
  }
}

}  // namespace dtr::runtime
