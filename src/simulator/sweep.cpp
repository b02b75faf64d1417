#include "simulator/sweep.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <filesystem>
#include <mutex>
#include <optional>
#include <thread>

namespace dtr::simulator {
namespace {

// Starts no more tasks after one has failed, and rethrows the failure with the lowest index.
void parallel_for(std::size_t count, unsigned jobs, const std::function<void(std::size_t)>& task) {
  std::vector<std::exception_ptr> failures(count);
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < count; i = next++) {
      try {
        task(i);
      } catch (...) {
        failures[i] = std::current_exception();
        next = count;
      }
    }
  };
  {
    std::vector<std::jthread> workers;
    for (std::size_t i = 1; i < std::min<std::size_t>(jobs, count); ++i) workers.emplace_back(work);
    work();
  }
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace

std::vector<Workload> load_workloads(std::span<const std::string> paths, unsigned jobs) {
  std::vector<std::string> stems;
  stems.reserve(paths.size());
  for (const std::string& path : paths) stems.push_back(std::filesystem::path(path).stem());

  std::vector<std::optional<Workload>> loaded(paths.size());
  parallel_for(paths.size(), jobs, [&](std::size_t i) {
    const bool unique = std::ranges::count(stems, stems[i]) == 1;
    loaded[i].emplace(unique ? stems[i] : paths[i], logger::read_log(paths[i]));
  });
  std::vector<Workload> workloads;
  for (std::optional<Workload>& workload : loaded) {
    if (workload) workloads.push_back(std::move(*workload));
  }
  return workloads;
}

std::vector<Outcome> sweep(std::span<const Workload> workloads, const Grid& grid, unsigned jobs,
                           const ProgressCallback& on_progress) {
  std::vector<Outcome> outcomes;
  for (const Workload& workload : workloads) {
    for (const std::string& policy : grid.policies) {
      for (const Budget& budget : grid.budgets) outcomes.push_back({&workload, policy, budget});
    }
  }
  std::mutex progress_mutex;
  std::size_t done = 0;
  if (on_progress) on_progress(done, outcomes.size());
  parallel_for(outcomes.size(), jobs, [&](std::size_t i) {
    Outcome& cell = outcomes[i];
    cell = cell.workload->simulate(cell.budget, cell.policy, grid.max_slowdown);
    const std::scoped_lock lock(progress_mutex);
    if (on_progress) on_progress(++done, outcomes.size());
  });
  return outcomes;
}

}  // namespace dtr::simulator
