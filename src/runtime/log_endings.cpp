#include "runtime/log_endings.h"

#include "runtime/autograd_clock.h"

namespace dtr::runtime {
namespace {

using logger::Ending;

bool is_logging(const Scope& scope) { return scope.log && !scope.log->has_ended(); }

}  // namespace

void LogEndings::on_log_begins(Scope& scope) {
  scope.unfinished_backward_passes = unfinished_backward_passes_;
  has_updated_ = false;
}

// The program may catch a backward pass's exception, so that no budget ever sees it.
void LogEndings::on_backward_begins() {
  if (!has_any_log()) return;
  ++unfinished_backward_passes_;
  call_if_backward_succeeds([this] { --unfinished_backward_passes_; });
}

bool LogEndings::has_any_log() const {
  bool found = false;
  scopes_.for_each_counting([&](const Scope& scope) { found = found || is_logging(scope); });
  return found;
}

// Where gradients are accumulated, a step goes on over several backward passes.
bool LogEndings::awaits_update() const {
  if (has_updated_) return false;
  bool has_optimizer = false;
  Origins::instance().for_each_on(device_, [&](const Origin& origin, Bytes) {
    has_optimizer = has_optimizer || origin.has_optimizer;
  });
  return has_optimizer;
}

void LogEndings::on_step_begins() {
  std::vector<Scope*> counting;
  scopes_.for_each_counting([&](Scope& scope) {
    if (is_logging(scope) && scope.steps_to_log) counting.push_back(&scope);
  });
  if (!counting.empty() && awaits_update()) return;
  has_updated_ = false;
  for (Scope* scope : counting) {
    if (scope->steps_to_log && --*scope->steps_to_log == 0) end(*scope);
  }
}

void LogEndings::note_failure() {
  // What fails after the last update that a log was to have is no concern of that log.
  if (has_updated_ && steps_.phase() == StepTracker::Phase::kAfterBackward) on_step_begins();
  scopes_.note_ending(Ending::kFailed);
}

void LogEndings::end(Scope& scope) {
  if (!is_logging(scope)) return;
  Ending ending = scope.ending;
  if (ending == Ending::kComplete) {
    if (unfinished_backward_passes_ > scope.unfinished_backward_passes) {
      ending = Ending::kFailed;
    } else if (steps_.phase() == StepTracker::Phase::kForward) {
      ending = Ending::kNoBackward;
    }
  }
  scopes_.end_log(scope, ending, census_.explain_peak(scope));
}

}  // namespace dtr::runtime
