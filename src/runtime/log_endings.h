// Decides when a scope's log ends, and whether it is whole.
#pragma once

#include <atomic>

#include "runtime/census.h"
#include "runtime/step_tracker.h"

namespace dtr::runtime {

// Members need the lock.
class LogEndings {
 public:
  LogEndings(c10::Device device, Scopes& scopes, const StepTracker& steps, Census& census)
      : device_(device), scopes_(scopes), steps_(steps), census_(census) {}

  void on_log_begins(Scope& scope);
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
  bool has_any_log() const;
  bool awaits_update() const;

  c10::Device device_;
  Scopes& scopes_;
  const StepTracker& steps_;
  Census& census_;
  bool has_updated_ = false;  // Since the last step that was counted.
  std::atomic<std::int64_t> unfinished_backward_passes_ = 0;
};

}  // namespace dtr::runtime
