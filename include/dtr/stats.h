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
  // Operators that passed the limit.
  std::int64_t overshoots = 0;
  // Allocations that were tried again after the device's allocator had failed.
  std::int64_t retries = 0;
  double compute_seconds = 0;  // In first runs.
  double recompute_seconds = 0;
  double search_seconds = 0;  // In choosing victims and in planning.
  // The most that an accelerator's allocator held, its cache included.
  std::int64_t reserved_peak_bytes = 0;
  // How often that allocator emptied its cache to satisfy a request, which waits for the device.
  std::int64_t cache_flushes = 0;
  std::int64_t planned_steps = 0;    // Steps that followed a plan to its end.
  std::int64_t offloaded_bytes = 0;  // Sent to the host or a folder.
  // That the step waited for transfers. For the host's memory it is worked out from the bandwidth.
  double transfer_wait_seconds = 0;
  std::int64_t tiled_ops = 0;  // Operators that ran a few rows at a time.
  // Calls that exact=False has split. While it is 0, the bits are those of plain PyTorch.
  std::int64_t split_ops = 0;
};

// Prints a short table.
DTR_API std::ostream& operator<<(std::ostream& stream, const Stats& stats);

}  // namespace dtr
