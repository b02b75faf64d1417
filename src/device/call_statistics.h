#pragma once

#include <c10/util/flat_hash_map.h>

#include <algorithm>

#include "engine/types.h"

namespace dtr::device {

// What earlier calls with the same signature (operator, shapes, types) took.
class CallStatistics {
 public:
  struct Entry {
    engine::Nanos cost = 0;
    int timings = 0;
    engine::Bytes peak = -1;   // Results and workspace together; negative until it has run.
    engine::Bytes needed = 0;  // The part of the peak that it is sure to take again.
    engine::Bytes results = 0;
    bool unstable = false;  // It has changed its algorithm for lack of memory.

    bool is_timed() const { return timings >= kEnoughTimings; }
  };

  Entry find(std::uint64_t signature) const {
    const auto found = entries_.find(signature);
    return found == entries_.end() ? Entry() : found->second;
  }

  // The cost follows the typical time, which is what a replay takes. It starts from the least of
  // the first runs, as those also pay for page faults and kernel selection, and outliers count
  // little.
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

  void set_memory(std::uint64_t signature, engine::Bytes peak, engine::Bytes needed,
                  engine::Bytes results) {
    Entry& entry = at(signature);
    entry.peak = peak;
    entry.needed = needed;
    entry.results = results;
  }

  void set_unstable(std::uint64_t signature) { at(signature).unstable = true; }

  // The largest workspace of a matrix product so far.
  engine::Bytes blas_workspace = 0;

 private:
  static constexpr int kEnoughTimings = 3;
  static constexpr int kRunsAveraged = 4;
  // Shapes that never repeat must not grow the table without end.
  static constexpr std::size_t kMaxEntries = 1 << 16;

  Entry& at(std::uint64_t signature) {
    if (entries_.size() >= kMaxEntries) entries_.clear();
    return entries_[signature];
  }

  ska::flat_hash_map<std::uint64_t, Entry> entries_;
};

}  // namespace dtr::device
