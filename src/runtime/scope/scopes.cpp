#include "runtime/scope/scopes.h"

#include <algorithm>
#include <ranges>

namespace dtr::runtime {

void Scopes::open(std::shared_ptr<Scope> scope) {
  update_statistics();
  scope->open = true;
  lingering_.reset();
  open_.push_back(std::move(scope));
  refresh();
}

void Scopes::close(Scope& scope) {
  update_statistics();
  const auto found =
      std::ranges::find_if(open_, [&](const auto& other) { return other.get() == &scope; });
  scope.open = false;
  if (open_.size() == 1) lingering_ = *found;
  open_.erase(found);
  refresh();
}

void Scopes::abandon_all() {
  for (const auto& scope : open_) {
    scope->open = false;
    scope->log.reset();
  }
  if (governing() != nullptr) lingering_ = std::make_shared<Scope>(Scope{.device = device_.id()});
  open_.clear();
  refresh();
}

void Scopes::refresh() {
  governing_ = nullptr;
  logs_.clear();
  for (auto it = open_.begin(); it != open_.end(); ++it) {
    Scope& scope = **it;
    if (scope.log && !scope.log->has_ended()) logs_.push_back(scope.log.get());
    const bool innermost = std::none_of(
        it + 1, open_.end(), [&](const auto& later) { return later->opener == scope.opener; });
    if (innermost &&
        (governing_ == nullptr || scope.settings.limit <= governing_->settings.limit)) {
      governing_ = &scope;
    }
  }
  if (logs_.empty() && listener_ == nullptr) engine_.set_observer(nullptr);
}

void Scopes::update_statistics(bool in_late_backward) {
  const engine::Counters now = engine_.counters();
  device_.take_figures(unreported_);
  const auto add_to = [&](Stats& stats, bool with_first_runs) {
    if (with_first_runs) {
      stats.peak_bytes = std::max(stats.peak_bytes, unreported_.peak_bytes);
      stats.reserved_peak_bytes =
          std::max(stats.reserved_peak_bytes, unreported_.reserved_peak_bytes);
      stats.cache_flushes += unreported_.cache_flushes;
      stats.compute_seconds += unreported_.compute_seconds;
      stats.overshoots += unreported_.overshoots;
    }
    stats.evictions += now.evictions - reported_.evictions;
    stats.recomputed_ops += now.recomputed_ops - reported_.recomputed_ops;
    stats.planned_steps += now.planned_steps - reported_.planned_steps;
    stats.retries += unreported_.retries;
    stats.tiled_ops += now.tiled_ops - reported_.tiled_ops;
    stats.split_ops += now.split_ops - reported_.split_ops;
    stats.offloaded_bytes += now.offloaded_bytes - reported_.offloaded_bytes;
    stats.transfer_wait_seconds += unreported_.transfer_wait_seconds;
    stats.recompute_seconds += unreported_.recompute_seconds;
    stats.search_seconds += engine::to_seconds(now.search_time - reported_.search_time);
  };
  for (const auto& scope : open_) add_to(scope->stats, true);
  if (lingering_) add_to(lingering_->stats, in_late_backward);
  reported_ = now;
  unreported_ = {};
}

void Scopes::attach_log(Scope& scope, std::unique_ptr<logger::LogWriter> log) {
  // Only the new log is to hear of the values that are alive already.
  logs_ = {log.get()};
  engine_.set_observer(this);
  scope.log = std::move(log);
  scope.ending = logger::Ending::kComplete;
  refresh();
}

std::shared_ptr<Scope> Scopes::logging_scope() const {
  for (const auto& scope : std::views::reverse(open_)) {
    if (scope->log) return scope;
  }
  return open_.empty() ? nullptr : open_.back();
}

void Scopes::end_log(Scope& scope, logger::Ending ending, const Explanation& explanation) {
  scope.log->end(ending, explanation);
  refresh();
}

void Scopes::note_ending(logger::Ending ending) {
  for (const auto& scope : open_) {
    if (scope->ending == logger::Ending::kComplete) scope->ending = ending;
  }
}

void Scopes::set_listener(engine::Observer* listener) {
  if (std::exchange(listener_, listener) == listener) return;
  if (logs_.empty()) engine_.set_observer(listener != nullptr ? this : nullptr);
}

std::vector<std::shared_ptr<logger::LogFile>> Scopes::drain_logs() {
  std::vector<std::shared_ptr<logger::LogFile>> files;
  for (const auto& scope : open_) {
    if (scope->log) files.push_back(scope->log->drain_to_file());
  }
  return files;
}

void Scopes::annotate(std::string_view text) {
  for (logger::LogWriter* log : logs_) log->annotate(text);
}

void Scopes::on_event(const engine::Event& event) {
  for (logger::LogWriter* log : logs_) log->on_event(event);
  if (listener_ != nullptr) listener_->on_event(event);
}

}  // namespace dtr::runtime
