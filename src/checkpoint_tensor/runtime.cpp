// Runtime: the registry, scopes and the phases of a step. storages.cpp has the rest.
#include "checkpoint_tensor/runtime.h"

#include <dtr/errors.h>

#include <algorithm>
#include <array>
#include <system_error>

#include "checkpoint_tensor/autograd_clock.h"
#include "checkpoint_tensor/lock.h"

namespace dtr::checkpoint_tensor {
namespace {

constexpr std::size_t kMaxRuntimes = 256;
std::array<Runtime*, kMaxRuntimes> runtimes;
std::atomic<std::size_t> runtime_count = 0;

}  // namespace

Runtime::Runtime(device::Device& device)
    : device_(device),
      policy_(Settings().policy),
      engine_(replayer_, engine::find_policy(policy_).make()) {}

std::span<Runtime* const> Runtime::all() { return {runtimes.data(), runtime_count.load()}; }

Runtime& Runtime::get(c10::Device device) {
  for (Runtime* runtime : all()) {
    if (runtime->device_.id() == device) return *runtime;
  }
  TORCH_INTERNAL_ASSERT(runtime_count < kMaxRuntimes);
  auto* runtime = new Runtime(device.is_cpu()    ? device::cpu()
                              : device.is_meta() ? device::meta()
                                                 : *new device::Accelerator(device));
  runtimes[runtime_count] = runtime;
  ++runtime_count;
  return *runtime;
}

Runtime* Runtime::find_active(c10::Device device) {
  for (Runtime* runtime : all()) {
    if (runtime->active_ && runtime->device_.id() == device) return runtime;
  }
  return nullptr;
}

bool Runtime::any_active() {
  const auto every = all();
  return std::ranges::any_of(every, [](const Runtime* one) { return one->is_active(); });
}

void Runtime::open(const std::shared_ptr<Scope>& scope,
                   const std::optional<std::string>& log_path) {
  if (accelerator_ != nullptr) accelerator_->cache().read_settings();
  const bool outermost = !scopes_.any_open();
  device_.sweep(true);
  update_statistics();
  limiter_.set_late_backward(false);
  // Before the scope opens, so that its peak does not count what a smaller limit evicts at once.
  if (!device_.is_capturing()) {
    if (active_)
      trim_history(had_backward_ ? HistoryTrimmer::Moment::kAfterStep
                                 : HistoryTrimmer::Moment::kScopeEdge);
    engine_.set_limit(scope->settings.limit);
    static_cast<void>(engine_.make_room(0));
    update_statistics();
  }
  untracked_.report_even_untraced();
  scopes_.open(scope);
  apply_scopes();
  try {
    if (log_path) start_log(*scope, *log_path);
  } catch (...) {
    close(*scope);
    throw;
  }
  if (!outermost) return;
  take_graph_growth();  // What came before the scope is no part of its step.
  begin_step();
}

void Runtime::close(Scope& scope) {
  device_.sweep(true);
  untracked_.report();
  const std::unique_ptr<logger::LogWriter> log = std::move(scope.log);
  scopes_.close(scope);
  first_later_node_ = next_node_number();
  apply_scopes();
  stop_if_idle();
  if (log) log->flush();
}

void Runtime::start_log(Scope& scope, const std::string& path) {
  device_.sweep(true);
  untracked_.report_even_untraced();
  // The new file may be the old one, so the old one is finished first.
  std::exception_ptr old_logs_error;
  try {
    if (scope.log) scope.log->flush();
  } catch (const std::system_error&) {
    old_logs_error = std::current_exception();
  }
  scopes_.attach_log(
      scope, logger::open_log(path, {.device = device_.id().str(),
                                     .policy = settings().policy,
                                     .limit = std::min(settings().limit, engine_.limit()),
                                     .cost_profile = std::string(
                                         device_.id().is_meta() ? settings().profile->name : ""),
                                     .untracked = untracked_.level()}));
  // A policy that remembered earlier steps would do what the log alone cannot predict.
  use_policy(policy_);
  if (old_logs_error) std::rethrow_exception(old_logs_error);
}

void Runtime::update_statistics() { scopes_.update_statistics(); }

void Runtime::after_fork_in_child() {
  scopes_.abandon_all();
  if (!device_.id().is_cpu()) return;  // A forked child cannot use its parent's accelerator.
  apply_scopes();
  stop_if_idle();
}

void Runtime::apply_scopes() {
  const Scope* scope = scopes_.governing();
  active_ = scope != nullptr;
  if (placer_) accelerator_->set_supplier(active_ ? placer_.get() : nullptr);
  limiter_.reset();
  if (scope != nullptr && scope->settings.policy != policy_) use_policy(scope->settings.policy);
}

void Runtime::use_policy(const std::string& name) {
  if (!engine_.is_traced()) untracked_.report_even_untraced();
  engine_.set_policy(engine::find_policy(name).make());
  policy_ = name;
  untracked_.report_next_time();
}

void Runtime::stop_if_idle() {
  if (!active_ || open_calls_ > 0 || scopes_.any_open() || limiter_.in_late_backward()) return;
  if (engine_.recomputable_bytes() > 0) return;
  update_statistics();
  scopes_.stop_lingering();
  apply_scopes();
}

void Runtime::begin_step() {
  has_graph_ = had_backward_ = false;
  backward_task_ = -1;
  if (placer_) placer_->card().begin_step();
  limiter_.begin_step();
  limiter_.follow_card();
  if (!engine_.is_traced()) untracked_.report_even_untraced();
  engine_.note_step();
}

void Runtime::enter(const Phase& phase) {
  ++open_calls_;
  device_.sweep(false);
  untracked_.report();
  const bool backward = phase.backward_task >= 0;
  if (backward && backward_task_ < 0) {
    had_backward_ = true;
    limiter_.begin_backward();
    if (placer_) placer_->card().begin_backward();
    engine_.note_backward();
  }
  backward_task_ = phase.backward_task;

  if (!scopes_.any_open()) {  // See Note [Lingering].
    const bool late =
        backward && (limiter_.in_late_backward() ||
                     (phase.reads_checkpoints && running_node_is_before(first_later_node_)));
    if (late && !limiter_.in_late_backward()) {
      limiter_.reset();
      if (!device_.is_capturing()) static_cast<void>(engine_.make_room(0));
      update_statistics();
    }
    limiter_.set_late_backward(late);
  } else if (!backward && phase.extends_graph && had_backward_) {
    trim_history(HistoryTrimmer::Moment::kAfterStep);
    begin_step();
  } else {
    trim_history(HistoryTrimmer::Moment::kBeforeCall);
  }
  if (phase.extends_graph && !std::exchange(has_graph_, true) && placer_ && !backward) {
    placer_->card().begin_forward();
  }
}

void Runtime::leave() {
  --open_calls_;
  held_.rewatch();
  if (limiter_.in_late_backward()) scopes_.update_statistics(true);
  stop_if_idle();
}

}  // namespace dtr::checkpoint_tensor
