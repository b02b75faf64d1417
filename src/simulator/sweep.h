#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "simulator/workload.h"

namespace dtr::simulator {

struct Grid {
  std::vector<Budget> budgets;
  std::vector<std::string> policies;
  double max_slowdown = kDefaultMaxSlowdown;
};

// Called by one worker at a time.
using ProgressCallback = std::function<void(std::size_t done, std::size_t total)>;

// Each is named by its file's stem or, where two stems are equal, by its path.
std::vector<Workload> load_workloads(std::span<const std::string> paths, unsigned jobs);

// Ordered by workload, then policy, then budget, and the same for any number of jobs.
std::vector<Outcome> sweep(std::span<const Workload> workloads, const Grid& grid, unsigned jobs,
                           const ProgressCallback& on_progress = {});

}  // namespace dtr::simulator
