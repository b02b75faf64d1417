#include <dtr/stats.h>

#include <iomanip>
#include <sstream>

#include "engine/sizes.h"

namespace dtr {

std::ostream& operator<<(std::ostream& stream, const Stats& stats) {
  std::ostringstream table;
  table << std::fixed << std::setprecision(3);
  const auto row = [&](const char* label, const auto& value) {
    table << (table.tellp() > 0 ? "\n" : "") << std::left << std::setw(24) << label << std::right
          << std::setw(12) << value;
  };
  row("limit", stats.limit_bytes ? engine::format_size(*stats.limit_bytes) : "none");
  row("peak memory", engine::format_size(stats.peak_bytes));
  if (stats.reserved_peak_bytes > 0) {
    row("peak reserved", engine::format_size(stats.reserved_peak_bytes));
  }
  row("evictions", stats.evictions);
  row("recomputed operators", stats.recomputed_ops);
  if (stats.tiled_ops > 0) row("operators run by rows", stats.tiled_ops);
  if (stats.split_ops > 0) row("split (inexact)", stats.split_ops);
  if (stats.planned_steps > 0) row("planned steps", stats.planned_steps);
  if (stats.offloaded_bytes > 0) row("offloaded", engine::format_size(stats.offloaded_bytes));
  if (stats.overshoots > 0) row("overshoots", stats.overshoots);
  if (stats.retries > 0) row("retries", stats.retries);
  if (stats.cache_flushes > 0) row("cache flushes", stats.cache_flushes);
  row("first runs (s)", stats.compute_seconds);
  row("recomputation (s)", stats.recompute_seconds);
  if (stats.transfer_wait_seconds > 0) row("awaiting transfers (s)", stats.transfer_wait_seconds);
  row("choosing victims (s)", stats.search_seconds);
  return stream << table.str();
}

}  // namespace dtr
