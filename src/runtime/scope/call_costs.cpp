#include "runtime/scope/call_costs.h"

#include <c10/core/DeviceGuard.h>

#include <random>

#include "replay/recipe.h"

namespace dtr::runtime {
namespace {

using operators::Arguments;
using operators::is_ordinary;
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
  const std::size_t first = info.has(Quirk::kBackward) ? 1 : 0;
  if (tensors.size() < first + 2 || tensors[first + 1].tensor().numel() == 0) return 0;
  if (info.has(Quirk::kMatrixProductWork))
    return 2 * elements(tensors.size() - 2) * size(tensors.size() - 1, -1);
  if (info.has(Quirk::kConvolutionWork)) {
    return 2 * (info.has(Quirk::kBackward) ? 2 * elements(0) : result_elements) *
           elements(first + 1) / size(first + 1, 0);
  }
  if (!info.has(Quirk::kAttentionWork)) return 0;
  // Two matrix products forward and five backward; a causal mask skips half of each.
  return (info.has(Quirk::kBackward) ? 5 : 2) * (causal ? 1 : 2) * elements(first) *
         size(first + 1, -2);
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
  for_each_tensor(results, [&](const at::Tensor& result, replay::Place) {
    if (!is_ordinary(*result.unsafeGetTensorImpl())) return;
    moves(result);
    result_elements += static_cast<double>(result.numel());
  });
  work.flops = count_flops(info, tensors, causal, result_elements);
  return work;
}

// A copy to another device takes other time and memory than the same copy from it.
std::uint64_t with_direction(std::uint64_t hash, const Call& call, c10::Device device) {
  return call.device_argument().value_or(device) != device ? hash + 1 : hash;
}

// Reading the clock twice is felt by the shortest operators, so only a sample of them is timed.
bool is_worth_timing_on_cpu(const cost::CallStatistics::Entry& known) {
  constexpr engine::Nanos kShort = 10'000;
  constexpr unsigned kOneIn = 8;
  // At random, as a stride could fall on the same operators in every step.
  thread_local std::minstd_rand dice;  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  return !known.is_timed() || known.cost >= kShort || dice() % kOneIn == 0;
}

}  // namespace

void CallCosts::look_up(const Call& call, Circumstances& at) const {
  at.causal = OperatorInfo::is_set(call.info.causal, call.values);
  at.signature =
      with_direction(signature_of(call.info, call.tensors, call.values), call, at.device);
  at.known = statistics_.find(at.signature);
  if (at.device.is_cpu()) at.is_timed = is_worth_timing_on_cpu(at.known);
  if (!at.stream || at.known.is_timed()) return;
  at.family = with_direction(family_of(call.info, call.tensors, call.values), call, at.device);
  // A first call is not timed: it sets libraries up, and its shapes may never come again.
  at.is_timed = !at.capturing && at.known.calls > 0 && calibration_.wants_timing(at.family);
}

cost::Estimate CallCosts::estimate(const Call& call, const Circumstances& at,
                                   const FirstRun& run) const {
  return scopes_.settings().profile->estimate(
      estimate_work(call.info, call.tensors, at.causal, run.results));
}

// Learns from the timings that have ended. REQUIRES: no graph is being captured.
void CallCosts::collect_timings() {
  for (; !pending_.empty(); pending_.pop_front()) {
    const auto& [laps, sample] = pending_.front();
    // See device::mark_time.
    const c10::DeviceGuard guard({laps.back().device_type(), laps.back().device_index()});
    if (!laps.back().query()) return;
    double millis = 0;
    for (std::size_t i = 0; i < laps.size(); i += 2) millis += laps[i].elapsedTime(laps[i + 1]);
    constexpr double kNanosPerMilli = 1e6;
    calibration_.add_timing(sample, static_cast<engine::Nanos>(millis * kNanosPerMilli));
  }
}

// See Note [Costs on an accelerator].
engine::Nanos CallCosts::calibrated_cost(const Call& call, const Circumstances& at, FirstRun& run) {
  const cost::Calibration::Sample sample{at.family, estimate(call, at, run)};
  if (!run.laps.empty()) {
    calibration_.expect_timing(at.family);
    pending_.emplace_back(std::move(run.laps), sample);
  }
  if (!at.capturing && !calibration_.is_timed(at.family)) collect_timings();
  const engine::Nanos cost = calibration_.cost_of(sample);
  if (calibration_.is_timed(at.family)) statistics_.settle_cost(at.signature, cost);
  return cost;
}

void CallCosts::count_split_call(std::string_view module) {
  scopes_.for_each_counting([&](Scope& scope) { ++scope.replays[module].split_operators; });
}

engine::Nanos CallCosts::learn(const Call& call, const Circumstances& at, FirstRun& run,
                               Bytes result_bytes) {
  std::optional<engine::Nanos> time = run.time;
  if (time) statistics_.add_timing(at.signature, *time);
  const cost::CallStatistics::Entry learned =
      at.capturing ? at.known : statistics_.add_call(at.signature, result_bytes);
  if (!time && learned.timings > 0) time = learned.cost;
  const engine::Nanos cost = ignores_timings       ? estimate(call, at, run).time
                             : learned.timings > 0 ? learned.replay_cost()
                             : at.stream           ? calibrated_cost(call, at, run)
                                                   : estimate(call, at, run).time;
  scopes_.unreported().compute_seconds += engine::to_seconds(time.value_or(cost));

  using Phase = StepTracker::Phase;
  const Phase phase = steps_.phase();
  const bool is_forward =
      phase == Phase::kNoGraph || phase == Phase::kForward || at.position.extends_graph;
  slowdown_.add_first_run(cost, is_forward);
  return cost;
}

void CallCosts::learn_from_replay(const engine::Operator& op, engine::Nanos host_time,
                                  bool is_tiled) {
  const replay::Recipe& recipe = replay::Recipe::of(op);
  // An accelerator has only been given the work, so there the learned cost stands in for the time.
  engine::Nanos time = op.cost;
  if (!op.has_run) {  // It was born evicted, and this was its first run.
    if (device_.is_cpu()) statistics_.add_timing(recipe.signature, host_time);
    time = 0;
  } else if (device_.is_cpu()) {
    time = host_time;
    if (!is_tiled) statistics_.add_replay_timing(recipe.signature, time);
  } else if (const auto known = statistics_.find(recipe.signature); known.timings > 0) {
    time = std::min(time, known.cost);
  }
  scopes_.unreported().recompute_seconds += engine::to_seconds(time);
  scopes_.for_each_counting([&](Scope& scope) {
    Explanation::Recomputation& replays = scope.replays[recipe.module];
    ++replays.operators;
    replays.seconds += engine::to_seconds(time);
    replays.tiled_operators += is_tiled ? 1 : 0;
  });
  // The lesser, because the process may have been paused during the first run or during this one.
  slowdown_.add_replay(op.id, std::min(time, op.cost));
}

void CallCosts::count_tiled_call(std::string_view module) {
  scopes_.for_each_counting([&](Scope& scope) { ++scope.replays[module].tiled_operators; });
}

}  // namespace dtr::runtime
