#include "runtime/runtime.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <array>

#include "checkpoint_tensor/write_watch.h"
#include "device/cpu.h"
#include "device/meta.h"
#include "runtime/scope/autograd_clock.h"
#include "runtime/scope/autograd_threads.h"
#include "runtime/scope/interception.h"
#include "runtime/scope/modules.h"
#include "runtime/scope/updates.h"
#include "runtime/tiles/row_description.h"

namespace dtr::runtime {
namespace {

constexpr std::size_t kMaxRuntimes = 256;
std::array<Runtime*, kMaxRuntimes> runtimes;
std::atomic<std::size_t> runtime_count = 0;

std::span<Runtime* const> list_runtimes() { return {runtimes.data(), runtime_count.load()}; }

// The weight that the call reads as part of a forward pass that may build a graph, or null.
const c10::StorageImpl* weight_of_layer(const Call& call, const Roles& roles) {
  if (!c10::GradMode::is_enabled() || this_threads_module().label.empty()) return nullptr;
  for (const Argument& argument : call.tensors) {
    if (!argument.written && roles.is_named_weight(argument.storage())) return argument.storage();
  }
  return nullptr;
}

}  // namespace

Runtime::Runtime(device::Device& device, Process& process) : device_(device), process_(process) {
  engine_.connect({&buffers_, &replayer_, &offloader_});
  refusals_.connect(offloadables_);
  process.writes.add_device(guard_);
  checkpoint_tensor::set_write_listener([](c10::StorageImpl& storage) {
    const locking::Lock lock;
    Process::get(lock).writes.before_outside_write(storage);
  });
}

std::unique_ptr<Runtime::CardParts> Runtime::make_card_parts() {
  auto* accelerator = dynamic_cast<device::Accelerator*>(&device_);
  if (accelerator == nullptr) return nullptr;
  return std::make_unique<CardParts>(engine_, *accelerator, scopes_, process_.roles, tenants_,
                                     refusals_);
}

std::span<Runtime* const> Runtime::all(const LockProof& /*lock*/) { return list_runtimes(); }

Runtime& Runtime::get(const LockProof& lock, c10::Device device) {
  for (Runtime* runtime : all(lock)) {
    if (runtime->device_.id() == device) return *runtime;
  }
  DTR_REQUIRE(runtime_count < kMaxRuntimes);
  auto* runtime = new Runtime(device.is_cpu()    ? device::cpu()
                              : device.is_meta() ? device::Meta::instance()
                                                 : *new device::Accelerator(device),
                              Process::get(lock));
  runtimes[runtime_count] = runtime;
  ++runtime_count;
  return *runtime;
}

Runtime* Runtime::find_active(const LockProof& lock, c10::Device device) {
  return is_active_on(device) ? &get(lock, device) : nullptr;
}

bool Runtime::is_active_on(c10::Device device) {
  return std::ranges::any_of(list_runtimes(), [&](const Runtime* one) {
    return one->active_ && one->device_.id() == device;
  });
}

bool Runtime::any_active() { return std::ranges::any_of(list_runtimes(), &Runtime::is_active); }

bool Runtime::is_interception_needed() {
  if (any_active()) return true;
  stop_intercepting();
  return false;
}

void Runtime::open(const std::shared_ptr<Scope>& scope,
                   const std::optional<std::string>& log_path) {
  if (card_) card_->device.cache().read_settings();
  checks_.end_pass();
  checks_.throw_if_changed();
  device_.sweep(true);
  scopes_.update_statistics();
  scopes_.set_late_backward(false);
  std::shared_ptr<logger::LogFile> log_file;
  try {
    if ((active_ || scope->settings.offloading.destination) && !device_.is_capturing())
      make_room_for(*scope);
    if (log_path) log_file = create_log_file(*log_path);
  } catch (...) {
    apply_scopes();  // Takes back the limit and the link of the scope that has failed to open.
    throw;
  }
  const bool outermost = !scopes_.any_open();
  ledger_.synchronize();
  scopes_.open(scope);
  device_.take_high();  // That of before the scope.
  apply_scopes();
  if (log_file) {
    logs_.begin(*scope, std::move(log_file));
    forget_earlier_steps();
  }
  if (!outermost) return;
  if (!scope->manual && forget_failed_update()) limiter_.forget_failed_update();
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
  if (!scope.manual) offloadables_.convert_all_allowed();
  scope.stats.offloaded_bytes += engine_.counters().offloaded_bytes - offloaded;
  scopes_.update_statistics();
}

void Runtime::close(Scope& scope) {
  device_.sweep(true);
  ledger_.report();
  census_.expect_peak();
  census_.after_call(0);
  logs_.end(scope);
  const std::unique_ptr<logger::LogWriter> log = std::move(scope.log);
  scopes_.close(scope);
  first_later_node_ = next_node_number();
  apply_scopes();
  checks_.end_pass();
  stop_if_idle();
  if (log) flush_unlocked(*log);
}

void Runtime::end_log(Scope& scope) {
  logs_.end(scope);
  if (scope.log) flush_unlocked(*scope.log);
}

void Runtime::finish_input_checks(bool waits) {
  const auto stop = c10::make_scope_exit([&] { stop_if_idle(); });
  checks_.flush();
  checks_.throw_if_changed(waits);
}

void Runtime::start_log(Scope& scope, const std::string& path) {
  const std::exception_ptr old_logs_error = logs_.replace(scope, path);
  forget_earlier_steps();
  if (old_logs_error) std::rethrow_exception(old_logs_error);
}

void Runtime::on_update_begins() {
  checks_.end_pass();
  model_state_.begin_update();
  steps_.on_update_begins();
}

void Runtime::on_update_ends() {
  checks_.end_pass();
  steps_.on_update_ends();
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
  if (card_) card_->device.set_supplier(active_ ? &card_->placer : nullptr);
  scopes_.set_listener(active_ && scope->settings.minimal ? &minimizer_ : nullptr);
  limiter_.reset();
  model_state_.forget_decision();
  if (scope != nullptr && scope->settings.policy != policy_) use_policy(scope->settings.policy);
}

void Runtime::use_policy(const std::string& name) {
  ledger_.set_policy(engine::find_policy(name).make());
  policy_ = name;
}

void Runtime::stop_if_idle() {
  if (scopes_.any_open() || !active_ || open_calls_ > 0 || scopes_.in_late_backward()) return;
  if (engine_.residency().recomputable_bytes() > 0 || !checks_.is_idle()) return;
  scopes_.update_statistics();
  scopes_.stop_lingering();
  apply_scopes();
}

// May free the lock.
void Runtime::begin_step() {
  if (scopes_.settings().minimal) minimizer_.end_step(scopes_.settings().max_slowdown);
  model_state_.begin_step();
  if (!active_) return;
  if (scopes_.settings().minimal) {
    scopes_.governing()->settings.limit = minimizer_.limit();
    limiter_.reset();
  }
  // A log has one bandwidth for all its steps.
  if (!scopes_.any_logs()) engine_.set_link(offloader_.revise(engine_.link()));
  if (card_) card_->card.begin_step();
  limiter_.begin_step();
  advisor_.begin_step();
  ledger_.note_step();
  if (scopes_.settings().minimal) minimizer_.begin_step(engine_);
}

void Runtime::run(Call& call) {
  offloaded_results_.before_call(call);
  model_state_.before_call();
  OpenCall open{call,
                {.device = device_.id(),
                 .position = take_autograd_position(),
                 .stream = device_.current_stream()},
                RunningKernel(process_.kernels, RunningKernels::Kind::kFirstRun)};
  open.at.capturing = open.at.stream && card_->device.is_capturing(*open.at.stream);
  for (const Argument& argument : call.tensors) {
    open.at.reads_checkpoints = open.at.reads_checkpoints || argument.tracked() != nullptr;
    if (argument.storage() != nullptr && !argument.shape_only)
      open.running.add(argument.storage(), argument.written);
  }
  call_costs_.look_up(call, open.at);
  if (call.info.is_mutable) note_write_in_update();
  if (call.info.has(Quirk::kMatrixProductWork) && call.info.row_rule != nullptr)
    advisor_.note_product(estimate_result_bytes(call));

  ++open_calls_;
  const auto end = c10::make_scope_exit([&] { leave(); });
  try {
    enter(open);
    census_.after_call(calls_.run(open));
    if (card_ && scopes_.any_open() && !engine_.is_traced())
      device_.ignore_highs_below(census_.least_telling_high());
    open.running.end();
    model_state_.after_call(call, open.at);
  } catch (...) {
    steps_.on_failure();
    throw;
  }
}

// Tells the parts where the step stands. That may turn checkpoint storages into plain ones.
void Runtime::enter(const OpenCall& open) {
  AutogradPosition position = open.at.position;
  if (steps_.awaits_forward() && !position.in_backward)
    position.weight = weight_of_layer(open.call, process_.roles);
  device_.sweep(false);
  if (!position.in_backward) gradients_.keep_recorded();
  const StepTracker::Transition transition = steps_.on_call(position);
  if (transition.begins_backward) {
    checks_.end_pass();
    model_state_.begin_backward();
    if (card_) card_->card.begin_backward(model_state_.do_gradients_leave());
    if (card_) note_backward_on(device_.id());
    ledger_.note_backward();
    logs_.on_backward_begins();
    census_.expect_peak();
  }
  if ((transition.begins_step || !scopes_.any_open()) && !position.in_backward) {
    checks_.flush();  // A backward pass that has failed has left its own.
    checks_.throw_if_changed();
  }
  if (!scopes_.any_open()) return enter_lingering(open.at);

  history_.trim(transition.begins_step ? History::Moment::kAfterStep
                                       : History::Moment::kBeforeCall);
  if (transition.begins_step) {
    logs_.on_step_begins();
    begin_step();
  }
  if (!transition.begins_forward || !card_) return;
  if (card_->card.wants_constants_gone()) storages_.evict_all();
  card_->card.begin_forward();
}

// See Note [Lingering].
void Runtime::enter_lingering(const Circumstances& at) {
  const bool was_late = scopes_.in_late_backward();
  const bool is_late =
      at.position.in_backward &&
      (was_late || (at.reads_checkpoints && running_node_is_before(first_later_node_)));
  if (is_late && !was_late) {
    limiter_.reset();
    if (!device_.is_capturing()) limiter_.shrink_to(engine_.limit());
    scopes_.update_statistics();
  }
  scopes_.set_late_backward(is_late);
}

void Runtime::leave() {
  engine_.transfers().free_dead_values();
  --open_calls_;
  held_.rewatch();
  if (scopes_.in_late_backward()) scopes_.update_statistics(true);
  stop_if_idle();
}

void Runtime::before_turning_plain(engine::Value& value) {
  if (card_) ledger_.off_the_record([&] { card_->blocks.pack_low(value); });
}

void Runtime::on_turning_plain(CheckpointStorage& storage, const engine::Value& value,
                               Verdict reason) {
  if (value.is_offloadable()) offloadables_.on_turned_plain();
  if (reason == Verdict::kOutlivedWeight ||
      (reason == Verdict::kGradient && storage.is_offloaded_gradient))
    model_state_.convert_soon(storage);
  attribution_.note_turned_plain(storage, value, reason);
}

void Runtime::on_exposed(CheckpointStorage& storage) {
  if (loans_.lend(storage)) return;
  const engine::Value* value = storage.value;
  const bool is_constant = value != nullptr && value->producer == nullptr;
  // One that torch.empty has just made is about to be filled, and is then as any plain tensor.
  const bool is_blank =
      value != nullptr && !is_constant && replay::Recipe::of(*value->producer).makes_blank;
  storages_.hand_over(storage, Verdict::kAddressTaken);
  if (is_constant) process_.writes.before_outside_write(storage);
  if (!is_blank) storage.exposed = true;
}

}  // namespace dtr::runtime
