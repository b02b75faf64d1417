// What first runs and replays cost: as timed, or else by a guess at their work. They are counted
// for statistics, and for Note [Thrashing].
#pragma once

#include "cost/calibration.h"
#include "device/stopwatch.h"
#include "runtime/scope/circumstances.h"
#include "runtime/scope/scopes.h"
#include "runtime/scope/slowdown_meter.h"

namespace dtr::runtime {

struct FirstRun {
  std::span<c10::IValue> results;
  std::optional<engine::Nanos> time;  // If the host has timed the kernel.
  device::Laps laps;                  // If an accelerator has.
  bool fell_back = false;             // The kernel carried on after a failed allocation.
};

class CallCosts {
 public:
  CallCosts(Scopes& scopes, const StepTracker& steps, cost::CallStatistics& statistics,
            SlowdownMeter& slowdown, c10::Device device)
      : scopes_(scopes), steps_(steps), statistics_(statistics), slowdown_(slowdown),
        device_(device) {}

  // Fills in what is known of such calls, and whether this one is to be timed.
  void look_up(const Call& call, Circumstances& at) const;
  // Learns from the run, and counts its time. Returns what a replay is expected to take.
  engine::Nanos learn(const Call& call, const Circumstances& at, FirstRun& run, Bytes result_bytes);
  void learn_from_replay(const engine::Operator& op, engine::Nanos host_time, bool is_tiled);

  // Both are for first runs.
  void count_split_call(std::string_view module);
  void count_tiled_call(std::string_view module);

  bool ignores_timings = false;  // For tests: every cost is an estimate, and so repeats.

 private:
  cost::Estimate estimate(const Call& call, const Circumstances& at, const FirstRun& run) const;
  engine::Nanos calibrated_cost(const Call& call, const Circumstances& at, FirstRun& run);
  void collect_timings();

  Scopes& scopes_;
  const StepTracker& steps_;
  cost::CallStatistics& statistics_;
  SlowdownMeter& slowdown_;
  c10::Device device_;
  // For an accelerator; see Note [Costs on an accelerator].
  cost::Calibration calibration_;
  std::deque<std::pair<device::Laps, cost::Calibration::Sample>> pending_;  // Not yet reached.
};

}  // namespace dtr::runtime
