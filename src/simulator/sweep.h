#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "simulator/workload.h"

namespace dtr::simulator {

// One policy on one workload, at each budget of a sweep.
using Curve = std::vector<Outcome>;

// Called by one worker at a time.
using ProgressCallback = std::function<void(std::size_t done, std::size_t total)>;

// Each is named by its file's stem or, where two stems are equal, by its path.
std::vector<Workload> load_workloads(std::span<const std::string> paths, unsigned jobs);

// Ordered by workload, then policy, and the same for any number of jobs.
std::vector<Curve> sweep(std::span<const Workload> workloads, std::span<const std::string> policies,
                         std::span<const Budget> budgets, double max_slowdown, unsigned jobs,
                         const ProgressCallback& on_progress);

}  // namespace dtr::simulator
