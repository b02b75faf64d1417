#pragma once

#include <c10/util/flat_hash_map.h>

#include <algorithm>

#include "engine/types.h"

namespace dtr::cost {

// What earlier calls with the same signature (operator, shapes, types) took.
class CallStatistics {
 public:
  static constexpr int kEnoughTimings = 3;

  struct Entry {
    engine::Nanos cost = 0;
    int timings = 0;
    int replays = 0;
    double replay_factor = 1;   // A replay's time over `cost`.
    int calls = 0;              // Counted only as far as timing needs.
    engine::Bytes results = 0;  // Of the last call.

    bool is_timed() const { return timings >= kEnoughTimings; }
    engine::Nanos replay_cost() const {
      return static_cast<engine::Nanos>(replay_factor * static_cast<double>(cost));
    }
  };

  Entry find(std::uint64_t signature) const {
    const auto found = entries_.find(signature);
    return found == entries_.end() ? Entry() : found->second;
  }

  // The cost follows the typical time. It starts from the least of the first runs, as those also
  // pay for page faults and kernel selection, and outliers count little.
  void add_timing(std::uint64_t signature, engine::Nanos time) {
    Entry& entry = at(signature);
    if (entry.timings == 0) {
      entry.cost = time;
    } else if (!entry.is_timed() || 2 * time < entry.cost) {
      entry.cost = std::min(entry.cost, time);
    } else {
      entry.cost += (std::min(time, 2 * entry.cost) - entry.cost) / kRunsAveraged;
    }
    entry.timings = std::min(entry.timings + 1, kEnoughTimings);
  }

  // For a cost that has been learned from other calls, and will not change.
  void settle_cost(std::uint64_t signature, engine::Nanos cost) {
    Entry& entry = at(signature);
    entry.cost = cost;
    entry.timings = kEnoughTimings;
  }

  // A first run often finds its inputs in the cache, and a replay does not. This is a factor, so
  // that it stays right for an operator that gets faster or slower and is not replayed again.
  void add_replay_timing(std::uint64_t signature, engine::Nanos time) {
    Entry& entry = at(signature);
    if (entry.cost == 0) return;
    const double factor =
        std::min(static_cast<double>(time) / static_cast<double>(entry.cost), kMaxReplayFactor);
    entry.replays = std::min(entry.replays + 1, kReplaysAveraged);
    entry.replay_factor += (factor - entry.replay_factor) / (entry.replays + 1);
  }

  const Entry& add_call(std::uint64_t signature, engine::Bytes results) {
    Entry& entry = at(signature);
    entry.calls = std::min(entry.calls + 1, kEnoughTimings + 1);
    entry.results = results;
    return entry;
  }

 private:
  static constexpr int kRunsAveraged = 4;
  static constexpr int kReplaysAveraged = 31;
  static constexpr double kMaxReplayFactor = 4;
  // Shapes that never repeat must not grow the table without end.
  static constexpr std::size_t kMaxEntries = 1 << 16;

  Entry& at(std::uint64_t signature) {
    if (entries_.size() >= kMaxEntries) entries_.clear();
    return entries_[signature];
  }

  ska::flat_hash_map<std::uint64_t, Entry> entries_;
};

}  // namespace dtr::cost
