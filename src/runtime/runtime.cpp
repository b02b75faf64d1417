#include "runtime/runtime.h"

#include <ATen/Context.h>

#include <algorithm>
#include <array>
#include <system_error>

#include "checkpoint_tensor/write_watch.h"
#include "engine/contract.h"
#include "locking/lock.h"
#include "runtime/autograd_clock.h"
#include "runtime/writes.h"

namespace dtr::runtime {
namespace {

constexpr std::size_t kMaxRuntimes = 256;
std::array<Runtime*, kMaxRuntimes> runtimes;
std::atomic<std::size_t> runtime_count = 0;

}  // namespace

Runtime::Runtime(device::Device& device) : device_(device) {
  checkpoint_tensor::set_write_listener(&before_outside_write);
}

std::span<Runtime* const> Runtime::all() { return {runtimes.data(), runtime_count.load()}; }

Runtime& Runtime::get(c10::Device device) {
  const auto find = [&] {
    const auto every = all();
    const auto found =
        std::ranges::find(every, device, [](Runtime* one) { return one->device_.id(); });
    return found == every.end() ? nullptr : *found;
  };
  if (Runtime* runtime = find()) return *runtime;
  // This runs Python, so not under the lock.
  if (!device.is_cpu() && !device.is_meta()) at::globalContext().lazyInitDevice(device.type());
  const locking::Lock lock;
  if (Runtime* runtime = find()) return *runtime;
  DTR_REQUIRE(runtime_count < kMaxRuntimes);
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

const Settings& Runtime::settings() const {
  DTR_REQUIRE(scopes_.governing() != nullptr);
  return scopes_.governing()->settings;
}

void Runtime::open(const std::shared_ptr<Scope>& scope,
                   const std::optional<std::string>& log_path) {
  if (accelerator_ != nullptr) accelerator_->cache().read_settings();
  device_.sweep(true);
  scopes_.update_statistics();
  scopes_.set_late_backward(false);
  if ((active_ || scope->settings.offloading.destination) && !device_.is_capturing()) {
    make_room_for(*scope);
  }
  const bool outermost = !scopes_.any_open();
  ledger_.synchronize();
  scopes_.open(scope);
  device_.take_high();  // That of before the scope.
  apply_scopes();
  try {
    if (log_path) start_log(*scope, *log_path);
  } catch (...) {
    close(*scope);
    throw;
  }
  if (!outermost) return;
  take_autograd_position();  // What came before the scope is no part of its step.
  steps_.on_budget_opens();
  begin_step();
}

// Before the scope opens, so that its peak does not count what its limit evicts at once.
void Runtime::make_room_for(Scope& scope) {
  if (active_)
    history_.trim(steps_.is_over() ? History::Moment::kAfterStep : History::Moment::kBudgetOpens);
  const Bytes offloaded = engine_.counters().offloaded_bytes;
  engine_.set_link(offloader_.use(scope.settings.offloading));
  limiter_.shrink_to(scope.settings.limit);
  try {
    if (!scope.manual) offloadables_.adopt_allowed();
  } catch (...) {
    apply_scopes();
    throw;
  }
  scope.stats.offloaded_bytes += engine_.counters().offloaded_bytes - offloaded;
  scopes_.update_statistics();
}

void Runtime::close(Scope& scope) {
  device_.sweep(true);
  ledger_.report();
  census_.expect_peak();
  census_.after_call(0);
  log_endings_.end(scope);
  const std::unique_ptr<logger::LogWriter> log = std::move(scope.log);
  scopes_.close(scope);
  first_later_node_ = next_node_number();
  apply_scopes();
  stop_if_idle();
  if (log) log->flush();
}

void Runtime::start_log(Scope& scope, const std::string& path) {
  device_.sweep(true);
  const Bytes untracked = ledger_.synchronize();
  // The new file may be the old one, so the old one is finished first.
  log_endings_.end(scope);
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
                                     .untracked = untracked,
                                     .link = engine_.link()}));
  log_endings_.on_log_begins(scope);
  // A policy that remembered earlier steps would do what the log alone cannot predict.
  use_policy(policy_);
  if (old_logs_error) std::rethrow_exception(old_logs_error);
}

void Runtime::after_fork_in_child() {
  scopes_.abandon_all();
  if (!device_.id().is_cpu()) return;  // A forked child cannot use its parent's accelerator.
  apply_scopes();
  stop_if_idle();
}

void Runtime::apply_scopes() {
  const Scope* scope = scopes_.governing();
  active_ = scope != nullptr;
  engine_.set_link(offloader_.use(active_ ? scope->settings.offloading : Offloading()));
  device_.set_budget_open(scopes_.any_open());
  if (placer_) accelerator_->set_supplier(active_ ? placer_.get() : nullptr);
  scopes_.set_listener(active_ && scope->settings.minimal ? &minimizer_ : nullptr);
  limiter_.reset();
  if (scope != nullptr && scope->settings.policy != policy_) use_policy(scope->settings.policy);
}

void Runtime::use_policy(const std::string& name) {
  ledger_.set_policy(engine::find_policy(name).make());
  policy_ = name;
}

void Runtime::stop_if_idle() {
  if (scopes_.any_open() || !active_ || open_calls_ > 0 || scopes_.in_late_backward()) return;
  if (engine_.recomputable_bytes() > 0) return;
  scopes_.update_statistics();
  scopes_.stop_lingering();
  apply_scopes();
}

// May free the lock.
void Runtime::begin_step() {
  if (settings().minimal) minimizer_.end_step(settings().max_slowdown);
  if (!active_) return;
  if (settings().minimal) {
    scopes_.governing()->settings.limit = minimizer_.limit();
    limiter_.reset();
  }
  // A log has one bandwidth for all its steps.
  if (!scopes_.any_logs()) engine_.set_link(offloader_.revise(engine_.link()));
  if (placer_) placer_->card().begin_step();
  limiter_.begin_step();
  ledger_.note_step();
  if (settings().minimal) minimizer_.begin_step(engine_);
}

void Runtime::enter(const AutogradPosition& position, bool reads_checkpoints) {
  ++open_calls_;
  device_.sweep(false);
  if (has_recorded_gradients_ && !position.in_backward) keep_gradients();
  const StepTracker::Transition transition = steps_.on_call(position);
  if (transition.begins_backward) {
    if (placer_) placer_->card().begin_backward();
    ledger_.note_backward();
    log_endings_.on_backward_begins();
    census_.expect_peak();
  }
  if (!scopes_.any_open()) return enter_lingering(position, reads_checkpoints);

  history_.trim(transition.begins_step ? History::Moment::kAfterStep
                                       : History::Moment::kBeforeCall);
  if (transition.begins_step) {
    log_endings_.on_step_begins();
    begin_step();
  }
  if (transition.begins_forward && placer_) placer_->card().begin_forward();
}

void Runtime::keep_gradients() {
  has_recorded_gradients_ = false;
  std::vector<engine::Value*> gradients;
  for (engine::Value* value : engine_.values()) {
    const CheckpointStorage* storage = value->live && value->producer != nullptr
                                           ? checkpoint_tensor::Slot::of(*value).storage()
                                           : nullptr;
    if (storage != nullptr && storage->gradient_depth > 0) gradients.push_back(value);
  }
  std::ranges::sort(gradients, {}, &engine::Value::id);
  try {
    storages_.keep_all(gradients, Verdict::kGradient);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // This call may have nothing to do with them. The error recurs if one is used.
  }
}

// See Note [Lingering].
void Runtime::enter_lingering(const AutogradPosition& position, bool reads_checkpoints) {
  const bool was_late = scopes_.in_late_backward();
  const bool is_late =
      position.in_backward &&
      (was_late || (reads_checkpoints && running_node_is_before(first_later_node_)));
  if (is_late && !was_late) {
    limiter_.reset();
    if (!device_.is_capturing()) limiter_.shrink_to(engine_.limit());
    scopes_.update_statistics();
  }
  scopes_.set_late_backward(is_late);
}

void Runtime::leave() {
  --open_calls_;
  held_.rewatch();
  if (scopes_.in_late_backward()) scopes_.update_statistics(true);
  stop_if_idle();
}

}  // namespace dtr::runtime
