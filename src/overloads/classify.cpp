#include "overloads/classify.h"

#include "overloads/accelerated.h"
#include "overloads/by_rows.h"
#include "overloads/gradients.h"
#include "overloads/permutations.h"
#include "runtime/interception.h"

namespace dtr::overloads {
namespace {

// A recipe copies a plain tensor of up to this size that its operator writes, such as running
// statistics, or that lies on the host while the operator runs elsewhere, such as a scalar.
constexpr Bytes kMaxCopiedBytes = Bytes{64} * 1024;

Verdict classify_moment(const Call& call, const Circumstances& at, bool follows_from_gradients) {
  const runtime::Scopes& scopes = at.runtime.scopes();
  if (!scopes.records(at.reads_checkpoints)) return Verdict::kAfterBudget;
  if (at.capturing) return Verdict::kCapturing;
  // dtr::checkpoint has asked for this very call.
  if (scopes.any_open() && scopes.governing()->manual) return Verdict::kRecorded;
  if (runtime::is_paused()) return Verdict::kPaused;
  if (follows_from_gradients) return Verdict::kGradient;
  if (is_update(call, at)) return Verdict::kUpdate;
  if (would_be_replayed_elsewhere(call, at)) return Verdict::kTunedConvolution;
  return Verdict::kRecorded;
}

Verdict classify_argument(const Argument& argument, const Circumstances& at) {
  if (!is_ordinary(argument.impl())) return Verdict::kSpecialTensor;
  // A write to a constant is recorded only as one to a plain tensor is.
  const bool is_managed =
      argument.written ? argument.is_recomputable() : argument.tracked() != nullptr;
  if (argument.is_on(at.device) && (is_managed || argument.shape_only)) {
    return Verdict::kRecorded;
  }
  const bool is_small = argument.storage_bytes() <= kMaxCopiedBytes;
  if (!argument.is_on(at.device)) {
    // Moving more than a scalar to an accelerator makes the host wait, and would again in a replay.
    const bool is_sent = at.stream && argument.impl().dim() > 0;
    const bool can_be_copied = argument.tracked() == nullptr && !argument.written &&
                               argument.is_on(c10::kCPU) && is_small && !is_sent;
    return can_be_copied ? Verdict::kRecorded : Verdict::kOtherDevice;
  }
  if (at.runtime.device().is_written_by_graph(*argument.storage())) return Verdict::kWrittenByGraph;
  // A storage that has been resized to nothing, for one.
  if (checkpoint_tensor::ByteRange::viewed_by(argument.impl()).end > argument.storage_bytes()) {
    return Verdict::kSpecialTensor;
  }
  return argument.written && !is_small ? Verdict::kWritesPlainTensor : Verdict::kRecorded;
}

Verdict classify_tensors(const Call& call, const Circumstances& at) {
  bool writes_checkpoint = false;
  bool writes_plain = false;
  for (const Argument& argument : call.tensors) {
    if (argument.written) (argument.is_recomputable() ? writes_checkpoint : writes_plain) = true;
  }
  const bool may_have_results =
      call.info.returns_new_tensors &&
      (at.known.calls == 0 || at.known.results >= at.runtime.limiter().min_bytes());
  if (!may_have_results && !writes_checkpoint) return Verdict::kSmall;

  for (const Argument& argument : call.tensors) {
    const Verdict verdict = classify_argument(argument, at);
    if (verdict != Verdict::kRecorded) return verdict;
  }
  // An exposed input is copied after the kernel, which may write it through another storage.
  const auto is_exposed = [&](const Argument& a) {
    return !a.written && a.is_on(at.device) && call.is_exposed(a, at.runtime.held());
  };
  return writes_plain && call.tensors.any(is_exposed) ? Verdict::kExposedInput : Verdict::kRecorded;
}

}  // namespace

Verdict classify_operator(const OperatorInfo& info) {
  if (info.has(kKeepsArguments) || info.has(kTakesArguments)) return Verdict::kSharesStorages;
  if (info.has(kNeverReplay)) return Verdict::kHiddenState;
  if (!info.trusted) return Verdict::kCustomOperator;
  return info.has_plain_arguments ? Verdict::kRecorded : Verdict::kOpaqueArgument;
}

Verdict classify(const Call& call, const Circumstances& circumstances, bool follows_from_gradients,
                 const engine::RowInfo& rows) {
  const bool is_recorded_gradient = follows_from_gradients && rows && !runtime::is_paused() &&
                                    is_gradient_worth_recording(call, circumstances, rows);
  Verdict verdict = is_recorded_gradient
                        ? Verdict::kRecorded
                        : classify_moment(call, circumstances, follows_from_gradients);
  if (verdict == Verdict::kRecorded) verdict = classify_operator(call.info);
  if (verdict == Verdict::kRecorded) verdict = classify_tensors(call, circumstances);
  if (verdict != Verdict::kRecorded) return verdict;
  const bool is_exact =
      static_cast<bool>(rows) || circumstances.runtime.settings().replay_nondeterministic ||
      call.info.is_reproducible(circumstances.device, call.values) || scatters_by_permutation(call);
  return is_exact ? Verdict::kRecorded : Verdict::kNondeterministic;
}

}  // namespace dtr::overloads
