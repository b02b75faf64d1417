#pragma once

#include <optional>
#include <span>
#include <string>

#include "simulator/sweep.h"

namespace dtr::simulator {

// A page with no script and no outside resource, about the workload and the policy of `lowest`. It
// shows one budget in detail: by default, of those that complete, the nearest to half the peak.
std::string render_report(std::span<const Curve> curves, const Outcome& lowest,
                          const std::optional<Budget>& budget, double max_slowdown);

}  // namespace dtr::simulator
