// Begins a scope's log, and decides when it ends and whether it is whole.
#pragma once

#include <atomic>

#include "runtime/diagnosis/census.h"
#include "runtime/history/ledger.h"
#include "runtime/scope/step_tracker.h"

namespace dtr::runtime {

// Both free the lock for a moment, and throw std::system_error.
std::shared_ptr<logger::LogFile> create_log_file(const std::string& path);
void flush_unlocked(logger::LogWriter& log);

class Logs {
 public:
  Logs(const engine::Engine& engine, Ledger& ledger, device::Device& device, Scopes& scopes,
       const StepTracker& steps, const Roles& roles, Census& census)
      : engine_(engine), ledger_(ledger), device_(device), scopes_(scopes), steps_(steps),
        roles_(roles), census_(census) {}

  void begin(Scope& scope, std::shared_ptr<logger::LogFile> file);
  // Ends any log of the scope, and begins another. Frees the lock for a moment, and throws if the
  // file cannot be made. Returns the error of an old log that was cut short, or null.
  std::exception_ptr replace(Scope& scope, const std::string& path);
  // REQUIRES: this thread is running that backward pass.
  void on_backward_begins();
  void on_update_ends() { has_updated_ = true; }
  // Ends the logs that have all the steps that they were to have.
  void on_step_begins();
  // An exception is leaving a budget.
  void note_failure();

  // Does nothing if the scope has no log, or that has ended.
  void end(Scope& scope);

 private:
  bool awaits_update() const;

  const engine::Engine& engine_;
  Ledger& ledger_;
  device::Device& device_;
  Scopes& scopes_;
  const StepTracker& steps_;
  const Roles& roles_;
  Census& census_;
  bool has_updated_ = false;  // Since the last step that was counted.
  std::atomic<std::int64_t> unfinished_backward_passes_ = 0;
};

}  // namespace dtr::runtime
