#pragma once

#include <dtr/export.h>

#include <cstdint>
#include <iosfwd>
#include <optional>

namespace dtr {

// What happened on a budget's device while it was open, and in a backward pass that came after it.
struct Stats {
  std::optional<std::int64_t> limit_bytes;
  std::int64_t peak_bytes = 0;
  std::int64_t evictions = 0;
  std::int64_t recomputed_ops = 0;
  // Operators that passed the limit. With a strict budget, only an accelerator can have any.
  std::int64_t overshoots = 0;
  // Operators that were run again after the device's allocator had failed.
  std::int64_t retries = 0;
  double compute_seconds = 0;  // In first runs.
  double recompute_seconds = 0;
  double search_seconds = 0;  // In choosing victims and in planning.
};

// Prints a short table.
DTR_API std::ostream& operator<<(std::ostream& stream, const Stats& stats);

}  // namespace dtr
