#include "runtime/logs.h"

#include <system_error>

#include "runtime/scope/autograd_clock.h"

namespace dtr::runtime {
namespace {

using logger::Ending;

bool is_logging(const Scope& scope) { return scope.log && !scope.log->has_ended(); }

}  // namespace

std::shared_ptr<logger::LogFile> create_log_file(const std::string& path) {
  std::shared_ptr<logger::LogFile> file;
  locking::wait_unlocked(
      [&] { file = std::make_shared<logger::LogFile>(path, locking::when_unlocked); });
  return file;
}

void flush_unlocked(logger::LogWriter& log) {
  locking::wait_unlocked([file = log.drain_to_file()] { file->flush(); });
}

std::exception_ptr Logs::replace(Scope& scope, const std::string& path) {
  device_.sweep(true);
  ledger_.synchronize();
  // The new file may be the old one, so the old one is finished first.
  end(scope);
  std::exception_ptr old_logs_error;
  try {
    if (scope.log) flush_unlocked(*scope.log);
  } catch (const std::system_error&) {
    old_logs_error = std::current_exception();
  }
  auto file = create_log_file(path);
  // Meanwhile, another thread may have closed the scope, or given it a log.
  end(scope);
  if (scope.open) begin(scope, std::move(file));
  return old_logs_error;
}

void Logs::begin(Scope& scope, std::shared_ptr<logger::LogFile> file) {
  const Settings& settings = scopes_.settings();
  const logger::LogHeader header{
      .device = device_.id().str(),
      .policy = settings.policy,
      .limit = std::min(settings.limit, engine_.limit()),
      .cost_profile = std::string(device_.id().is_meta() ? settings.profile->name : ""),
      .untracked = ledger_.synchronize(),
      .link = engine_.link(),
      .exact = settings.exact};
  scopes_.attach_log(scope, logger::begin_log(std::move(file), header));
  scope.unfinished_backward_passes = unfinished_backward_passes_;
  has_updated_ = false;
}

// The program may catch a backward pass's exception, so that no budget ever sees it.
void Logs::on_backward_begins() {
  if (!scopes_.any_logs()) return;
  ++unfinished_backward_passes_;
  call_if_backward_succeeds([this] { --unfinished_backward_passes_; });
}

// Where gradients are accumulated, a step goes on over several backward passes.
bool Logs::awaits_update() const {
  if (has_updated_) return false;
  bool has_optimizer = false;
  roles_.for_each([&](const c10::StorageImpl& storage, const Role& role) {
    has_optimizer = has_optimizer || (role.has_optimizer && storage.device() == device_.id());
  });
  return has_optimizer;
}

void Logs::on_step_begins() {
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

void Logs::note_failure() {
  // What fails after the last update that a log was to have is no concern of that log.
  if (has_updated_ && steps_.phase() == StepTracker::Phase::kAfterBackward) on_step_begins();
  scopes_.note_ending(Ending::kFailed);
}

void Logs::end(Scope& scope) {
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
