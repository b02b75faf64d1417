#include "overloads/attribution.h"

#include "runtime/modules.h"

namespace dtr::overloads {
namespace {

using runtime::Kind;
using runtime::Origin;
using runtime::Origins;
using runtime::Verdict;

constexpr Bytes kLeastBytesWorthNoting = 128;

Origin origin_of(const Call& call, Verdict verdict) {
  if (verdict == Verdict::kGradient) return {Kind::kGradients};
  if (verdict == Verdict::kUpdate) {
    return {makes_optimizer_state(call) ? Kind::kOptimizerState : Kind::kWorkspace};
  }
  return {.reason = verdict, .module = runtime::this_threads_module().label, .op = call.info.name};
}

std::int64_t rows_of(const Call& call, const NewResult& result) {
  const bool is_product = call.info.arithmetic == OperatorInfo::Arithmetic::kMatrixProduct;
  return is_product && result.impl->dim() == 2 ? result.impl->size(0) : 0;
}

}  // namespace

// An optimizer makes its state as blanks or copies, and computes its temporaries.
bool makes_optimizer_state(const Call& call) {
  return call.info.has(kShapeOnly) || call.info.name == "aten::clone";
}

void attribute_results(const Call& call, runtime::Runtime& runtime, const NewResults& found,
                       Verdict verdict, bool was_recording) {
  runtime::Limiter& limiter = runtime.limiter();
  const auto note = [&](const NewResult& result, Verdict reason) {
    const Bytes bytes = result.bytes();
    if (verdict != Verdict::kGradient && verdict != Verdict::kUpdate) {
      limiter.advisor().note_result(bytes, rows_of(call, result));
    }
    if (reason == Verdict::kSmall) limiter.count_small_results(bytes);
    if (reason == Verdict::kRecorded || bytes < kLeastBytesWorthNoting) return;
    c10::StorageImpl& storage = *checkpoint_tensor::peek_storage(*result.impl);
    // A custom operator may return a storage that is older than the call.
    call.info.is_builtin ? Origins::instance().note_new(storage, origin_of(call, reason))
                         : Origins::instance().note(storage, origin_of(call, reason));
  };
  for (const NewResult& result : found.adoptable) note(result, verdict);
  for (const NewResult& result : found.others) {
    const bool is_small = was_recording && result.bytes() < limiter.min_bytes();
    note(result, is_small ? Verdict::kSmall : was_recording ? Verdict::kSpecialTensor : verdict);
  }
}

void attribute_writes(const Call& call, Verdict verdict) {
  for (const Argument& argument : call.tensors) {
    if (!argument.written || CheckpointStorage::from(argument.storage()) == nullptr) continue;
    Origin* origin = Origins::instance().find(argument.storage());
    if (origin != nullptr && origin->reason == Verdict::kKept && verdict != Verdict::kSmall) {
      *origin = origin_of(call, verdict);
    }
  }
}

}  // namespace dtr::overloads
