#pragma once

#include <span>
#include <string>

#include "simulator/timeline.h"

namespace dtr::simulator {

// Evenly spaced between the peak and the lowest budget, which is the last.
std::vector<Budget> budgets_down_to(const Outcome& lowest);

// The budget to show in detail: of those that `policy` completes, the nearest to half the peak.
Budget choose_budget(std::span<const Outcome> sweep, std::string_view policy);

// A page with no script and no outside resource. `sweep` is of the timelines' workload alone.
std::string render_report(std::span<const Outcome> sweep, std::size_t budget_count,
                          const Timeline& unlimited, const Timeline& limited,
                          const Outcome& lowest);

}  // namespace dtr::simulator
