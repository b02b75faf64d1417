#include "runtime/calls/classifier.h"

#include "operators/reproducibility.h"
#include "runtime/calls/accelerated.h"
#include "runtime/scope/interception.h"

namespace dtr::runtime {
namespace {

// A recipe copies a plain tensor of up to this size that its operator writes, such as running
// statistics, or that lies on the host while the operator runs elsewhere, such as a scalar.
constexpr Bytes kMaxCopiedBytes = Bytes{64} * 1024;

}  // namespace

Verdict Classifier::classify_moment(const Call& call, const Circumstances& at) const {
  if (!scopes_.records(at.reads_checkpoints)) return Verdict::kAfterBudget;
  if (at.capturing) return Verdict::kCapturing;
  // dtr::checkpoint has asked for this very call.
  if (scopes_.any_open() && scopes_.governing()->manual) return Verdict::kRecorded;
  if (is_paused()) return Verdict::kPaused;
  if (at.follows_from_gradients) return Verdict::kGradient;
  if (gradients_.is_update(call, at)) return Verdict::kUpdate;
  if (would_be_replayed_elsewhere(call, at, scopes_.settings())) return Verdict::kTunedConvolution;
  return Verdict::kRecorded;
}

Verdict Classifier::classify_argument(const Argument& argument, const Circumstances& at) const {
  if (!operators::is_ordinary(argument.impl())) return Verdict::kSpecialTensor;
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
  if (device_.is_written_by_graph(*argument.storage())) return Verdict::kWrittenByGraph;
  // A storage that has been resized to nothing, for one.
  if (checkpoint_tensor::ByteRange::viewed_by(argument.impl()).end > argument.storage_bytes()) {
    return Verdict::kSpecialTensor;
  }
  return argument.written && !is_small ? Verdict::kWritesPlainTensor : Verdict::kRecorded;
}

Verdict Classifier::classify_tensors(const Call& call, const Circumstances& at) const {
  bool writes_checkpoint = false;
  bool writes_plain = false;
  for (const Argument& argument : call.tensors) {
    if (argument.written) (argument.is_recomputable() ? writes_checkpoint : writes_plain) = true;
  }
  const bool may_have_results =
      call.info.returns_new_tensors && (at.known.calls == 0 || at.known.results >= at.min_bytes);
  if (!may_have_results && !writes_checkpoint) return Verdict::kSmall;

  for (const Argument& argument : call.tensors) {
    const Verdict verdict = classify_argument(argument, at);
    if (verdict != Verdict::kRecorded) return verdict;
  }
  // An exposed input is copied after the kernel, which may write it through another storage.
  const auto is_shared = [&](const Argument& a) {
    return !a.written && a.is_on(at.device) && is_exposed(call, a, held_);
  };
  return writes_plain && call.tensors.any(is_shared) ? Verdict::kExposedInput : Verdict::kRecorded;
}

Verdict classify_operator(const OperatorInfo& info) {
  if (info.outlasts_its_call()) return Verdict::kSharesStorages;
  if (info.has(Quirk::kNeverReplay)) return Verdict::kHiddenState;
  if (!info.trusted) return Verdict::kCustomOperator;
  return info.has_plain_arguments ? Verdict::kRecorded : Verdict::kOpaqueArgument;
}

Verdict Classifier::classify(const Call& call, const Circumstances& at,
                             const engine::RowInfo& rows) const {
  const bool is_recorded_gradient = at.follows_from_gradients && rows && !is_paused() &&
                                    rows_.is_gradient_worth_recording(call, at, rows);
  Verdict verdict = is_recorded_gradient ? Verdict::kRecorded : classify_moment(call, at);
  if (verdict == Verdict::kRecorded) verdict = classify_operator(call.info);
  if (verdict == Verdict::kRecorded) verdict = classify_tensors(call, at);
  if (verdict != Verdict::kRecorded) return verdict;
  const bool is_exact = static_cast<bool>(rows) || scopes_.settings().replay_nondeterministic ||
                        operators::is_reproducible(call, at.device);
  return is_exact ? Verdict::kRecorded : Verdict::kNondeterministic;
}

}  // namespace dtr::runtime
