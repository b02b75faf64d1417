#include "overloads/call_costs.h"

namespace dtr::overloads {
namespace {

using replay::for_each_tensor;

double count_flops(const OperatorInfo& info, const Arguments& tensors, bool causal,
                   double result_elements) {
  const auto elements = [&](std::size_t i) {
    return static_cast<double>(tensors[i].tensor().numel());
  };
  const auto size = [&](std::size_t i, int dim) {
    return static_cast<double>(tensors[i].tensor().size(dim));
  };
  // A backward operator takes the gradient first, and then the forward operator's arguments.
  const std::size_t first = info.is_backward ? 1 : 0;
  if (tensors.size() < first + 2 || tensors[first + 1].tensor().numel() == 0) return 0;
  switch (info.arithmetic) {
    case OperatorInfo::Arithmetic::kMatrixProduct:
      return 2 * elements(tensors.size() - 2) * size(tensors.size() - 1, -1);
    case OperatorInfo::Arithmetic::kConvolution:
      return 2 * (info.is_backward ? 2 * elements(0) : result_elements) * elements(first + 1) /
             size(first + 1, 0);
    case OperatorInfo::Arithmetic::kAttention:
      // Two matrix products forward and five backward; a causal mask skips half of each.
      return (info.is_backward ? 5 : 2) * (causal ? 1 : 2) * elements(first) * size(first + 1, -2);
    case OperatorInfo::Arithmetic::kLittle:
      break;
  }
  return 0;
}

cost::Work estimate_work(const OperatorInfo& info, const Arguments& tensors, bool causal,
                         std::span<const c10::IValue> results) {
  cost::Work work;
  double result_elements = 0;
  const auto moves = [&](const at::Tensor& tensor) {
    if (!is_ordinary(*tensor.unsafeGetTensorImpl())) return;
    work.bytes_moved += static_cast<Bytes>(tensor.nbytes());
    work.half_precision = work.half_precision || c10::isReducedFloatingType(tensor.scalar_type());
  };
  for (const Argument& argument : tensors) {
    if (!argument.shape_only) moves(argument.tensor());
  }
  for_each_tensor(results, [&](const at::Tensor& result, Place) {
    if (!is_ordinary(*result.unsafeGetTensorImpl())) return;
    moves(result);
    result_elements += static_cast<double>(result.numel());
  });
  work.flops = count_flops(info, tensors, causal, result_elements);
  return work;
}

cost::Estimate estimate(const Call& call, const Circumstances& at, const FirstRun& run) {
  return at.runtime.settings().profile->estimate(
      estimate_work(call.info, call.tensors, at.causal, run.results));
}

// See Note [Costs on an accelerator].
engine::Nanos calibrated_cost(const Call& call, const Circumstances& at, FirstRun& run) {
  runtime::Costs& costs = at.runtime.costs();
  const cost::Calibration::Sample sample{at.family, estimate(call, at, run)};
  if (!run.laps.empty()) {
    costs.calibration.expect_timing(at.family);
    costs.pending.add(std::move(run.laps), sample);
  }
  if (!at.capturing && !costs.calibration.is_timed(at.family))
    costs.pending.collect(costs.calibration);
  const engine::Nanos cost = costs.calibration.cost_of(sample);
  if (costs.calibration.is_timed(at.family)) costs.calls.settle_cost(at.signature, cost);
  return cost;
}

}  // namespace

engine::Nanos learn_cost(const Call& call, const Circumstances& at, FirstRun& run,
                         Bytes result_bytes) {
  runtime::Runtime& runtime = at.runtime;
  cost::CallStatistics& statistics = runtime.costs().calls;
  std::optional<engine::Nanos> time;
  if (run.timer) {
    time = std::chrono::nanoseconds(std::chrono::steady_clock::now() - *run.timer).count();
    statistics.add_timing(at.signature, *time);
  }
  const cost::CallStatistics::Entry learned =
      at.capturing ? at.known : statistics.add_call(at.signature, result_bytes);
  if (!time && learned.timings > 0) time = learned.cost;
  const engine::Nanos cost = learned.timings > 0 ? learned.replay_cost()
                             : at.stream         ? calibrated_cost(call, at, run)
                                                 : estimate(call, at, run).time;
  runtime.scopes().unreported().compute_seconds += engine::to_seconds(time.value_or(cost));

  using Phase = runtime::StepTracker::Phase;
  const Phase phase = runtime.steps().phase();
  const bool is_forward =
      phase == Phase::kNoGraph || phase == Phase::kForward || at.position.extends_graph;
  runtime.limiter().slowdown().add_first_run(cost, is_forward);
  return cost;
}

}  // namespace dtr::overloads
