#pragma once

#include <map>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "simulator/workload.h"

namespace dtr::simulator {

// What one kind of operator did in a simulation.
struct OperatorTotals {
  std::string_view name;
  engine::Bytes bytes_at_peak = 0;  // Of its results.
  std::int64_t runs = 0;
  std::int64_t replays = 0;
  engine::Nanos replay_time = 0;
};

// Who holds the memory while an operator runs. In order: constants and untracked memory, the
// results of each operator that was asked for, those of all others, and the running operator's
// results and workspace.
using Holdings = std::vector<engine::Bytes>;

// A slice of the simulated time, at its fullest moment.
struct Column {
  Holdings holdings;
  engine::Bytes peak = 0;
  double recomputing = 0;  // The share of the slice that replays take.
};

struct Mark {
  double time = 0;
  std::string_view text;
};

// Records one simulation, for plots. Times are in ns.
class Timeline final : engine::Probe {
 public:
  Timeline(const Workload& workload, const Budget& budget, std::string_view policy,
           double max_slowdown);

  const Outcome& outcome() const { return outcome_; }
  double duration() const { return duration_; }
  std::vector<OperatorTotals> operators() const;
  Holdings at_peak(std::span<const std::string_view> names) const;
  std::vector<Column> columns(std::size_t count, std::span<const std::string_view> names) const;
  std::vector<Explanation::Recomputation> recomputed_modules() const;
  // The starts of backward passes and the log's annotations, in order.
  std::vector<Mark> marks() const;

 private:
  struct Run {
    std::size_t op = 0;
    double start = 0;
    engine::Nanos cost = 0;
    engine::Bytes peak = 0;
    engine::Bytes untracked = 0;
    std::size_t changes = 0;  // How many precede it.
    std::size_t event = 0;    // The next call of the trace, which may be this run.
    bool replayed = false;
  };
  struct Change {
    std::size_t op = 0;
    engine::Bytes bytes = 0;
  };
  class Ledger;

  void on_run(const engine::CallInfo& call, engine::Bytes peak, bool replayed) override;
  void on_residency(std::string_view producer, engine::Bytes change) override;
  std::size_t index_of(std::string_view name);
  Run peak_run() const;

  const logger::Log& log_;
  // The empty name, first, is that of constants.
  std::vector<std::string_view> names_ = {""};
  std::unordered_map<std::string_view, std::size_t> indices_ = {{"", 0}};
  std::vector<Run> runs_;
  std::vector<Change> changes_;
  std::map<std::string_view, Explanation::Recomputation> modules_;
  std::size_t next_event_ = 0;
  engine::Bytes untracked_ = 0;
  double duration_ = 0;
  Outcome outcome_;
};

}  // namespace dtr::simulator
