// Drives an engine from a trace, with numbers in place of memory and kernels.
#pragma once

#include <memory>
#include <string_view>

#include "engine/engine.h"

namespace dtr::engine {

// Hears how a simulation goes, for plots.
class Probe {
 public:
  virtual ~Probe() = default;
  // `peak` is the most memory in use while the operator ran.
  virtual void on_run(const CallInfo& call, Bytes peak, bool replayed) = 0;
  // A result of `producer` gained (positive) or lost its buffer. Constants have an empty name.
  virtual void on_residency(std::string_view producer, Bytes change) = 0;
};

struct SimulationOptions {
  Bytes limit = kNoLimit;
  std::string_view policy = "auto";
  // The simulation stops as thrashed once its slowdown passes this.
  double max_slowdown = std::numeric_limits<double>::infinity();
  Probe* probe = nullptr;
  Observer* observer = nullptr;  // Hears the engine's events.
  // Whether the policy is shown the trace first. If not, `plan` acts as it does in a real run.
  bool foresight = true;
  Link link;
  // If not, waits for transfers count as part of the plain step unless replays cause them, as in a
  // real run.
  bool waits_are_slowdown = true;
};

// Its base_cost is that of the whole trace, even if the simulation stopped early.
struct SimulationResult : Counters {
  enum class Status : std::uint8_t { kOk, kOutOfMemory, kThrashed };

  Status status = Status::kOk;
  Bytes peak_bytes = 0;
  // Where the status is not kOk: the operator that was running, and the bytes that it needed in
  // all.
  std::string_view failed_operator;
  Bytes needed_bytes = 0;
};

// REQUIRES: the trace uses only ids that are live at that point. Each id that it skips takes
// memory. Thread-safe.
SimulationResult simulate(const Trace& trace, const SimulationOptions& options);
// With this policy in place of the one that the options name.
SimulationResult simulate(const Trace& trace, const SimulationOptions& options,
                          std::unique_ptr<AttachedPolicy> policy);

}  // namespace dtr::engine
