#include "simulator/sweep.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <filesystem>
#include <mutex>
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

  std::vector<Workload> workloads(paths.size());
  parallel_for(paths.size(), jobs, [&](std::size_t i) {
    const bool unique = std::ranges::count(stems, stems[i]) == 1;
    workloads[i] = Workload(unique ? stems[i] : paths[i], logger::read_log(paths[i]));
  });
  return workloads;
}

std::vector<Curve> sweep(std::span<const Workload> workloads, std::span<const std::string> policies,
                         std::span<const Budget> budgets, double max_slowdown, unsigned jobs,
                         const ProgressCallback& on_progress) {
  std::vector<Curve> curves(workloads.size() * policies.size(), Curve(budgets.size()));
  const std::size_t total = curves.size() * budgets.size();
  std::mutex progress_mutex;
  std::size_t done = 0;
  on_progress(done, total);
  parallel_for(total, jobs, [&](std::size_t i) {
    const std::size_t curve = i / budgets.size();
    const std::size_t budget = i % budgets.size();
    curves[curve][budget] = workloads[curve / policies.size()].simulate(
        budgets[budget], policies[curve % policies.size()], max_slowdown);
    const std::scoped_lock lock(progress_mutex);
    on_progress(++done, total);
  });
  return curves;
}

}  // namespace dtr::simulator
