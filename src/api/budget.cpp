#include <ATen/Context.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <dtr/dtr.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <ranges>
#include <unordered_set>

#include "api/explanations.h"
#include "api/internal.h"
#include "checkpoint_tensor/kernel_scope.h"
#include "engine/policies/registry.h"
#include "engine/sizes.h"
#include "hooks/allocators.h"
#include "hooks/operators.h"
#include "locking/lock.h"
#include "runtime/runtime.h"
#include "runtime/scope/autograd_clock.h"
#include "runtime/scope/interception.h"
#include "transfer/open_destination.h"

namespace dtr {
namespace {

using locking::Lock;
using runtime::Opener;
using runtime::Runtime;
using runtime::Scope;
using runtime::Settings;

// Never destroyed.
struct Budgets {
  std::vector<std::shared_ptr<Scope>> open;
  std::shared_ptr<Budget> unscoped;
  std::optional<std::string> next_log;
  std::unordered_set<c10::Device> devices;  // That have had a budget.
};

Budgets& budgets(const Lock& /*lock*/) {
  static auto* const state = new Budgets;
  std::erase_if(state->open, [](const auto& scope) { return !scope->open; });
  return *state;
}

// This may run Python, so not under the lock.
void initialize(c10::Device device) {
  if (!device.is_cpu() && !device.is_meta()) at::globalContext().lazyInitDevice(device.type());
}

// REQUIRES: the lock is not held.
Opener this_opener() { return {.task = internal::current_task()}; }

// The opener's innermost scope. For a task, failing that, the one around its event loop.
Scope* innermost_of(const Lock& lock, const Opener& opener) {
  for (const Opener& wanted : {opener, Opener{.thread = opener.thread}}) {
    for (const auto& scope : std::views::reverse(budgets(lock).open)) {
      if (scope->opener == wanted) return scope.get();
    }
  }
  return nullptr;
}

// These restore the thread's dispatch keys when they end, and so would take ours away.
bool is_in_key_guard() { return c10::InferenceMode::is_enabled() || runtime::is_in_backward(); }

thread_local bool has_set_a_budget = false;

// exit() frees the thread's variables, PyTorch's current streams among them, before it runs any
// handler or static destructor. A budget that ends in one of those must leave its device alone.
std::atomic<bool> is_process_exiting = false;

// As a variable of the main thread, it tells of the exit before any static Budget is destroyed.
struct ExitWatch {
  ~ExitWatch() {
    if (gettid() == getpid()) is_process_exiting = true;
  }
};

// Returns the budget before, to be closed without the lock.
std::shared_ptr<Budget> replace_unscoped(std::shared_ptr<Budget> budget) {
  const Lock lock;
  return std::exchange(budgets(lock).unscoped, std::move(budget));
}

Settings apply(const Options& options, Settings settings) {
  if (options.policy) settings.policy = engine::find_policy(*options.policy).name;
  if (options.profile) settings.profile = &cost::find_profile(*options.profile);
  settings.strict = options.strict.value_or(settings.strict);
  settings.max_slowdown = options.max_slowdown.value_or(settings.max_slowdown);
  if (options.min_bytes) settings.min_bytes = options.min_bytes;
  settings.replay_nondeterministic =
      options.replay_nondeterministic.value_or(settings.replay_nondeterministic);
  settings.tiles = options.tiles.value_or(settings.tiles);
  settings.exact = options.exact.value_or(settings.exact);
  if (!(settings.max_slowdown >= 1)) {
    throw std::invalid_argument("max_slowdown must be at least 1; infinity switches the check off");
  }
  if (settings.min_bytes.value_or(0) < 0)
    throw std::invalid_argument("min_bytes must not be negative");
  if (options.log_steps.value_or(1) < 1)
    throw std::invalid_argument("log_steps must be at least 1");
  if (options.offload_limit &&
      (options.offload_limit->is_minimal() || options.offload_limit->share())) {
    throw std::invalid_argument(
        "offload_limit is a size or 'auto', and cannot be 'min' or a share");
  }
  return settings;
}

// Empty unless the limit is a size or a share.
std::optional<engine::Bytes> find_bytes(const Limit& limit, Runtime& runtime,
                                        const Settings& settings) {
  const std::optional<double> share = limit.share();
  if (!share) return limit.bytes();
  device::Device& device = runtime.device();
  const engine::Bytes all = device.id().is_meta() ? settings.profile->memory : device.total_bytes();
  return static_cast<engine::Bytes>(*share * static_cast<double>(all));
}

// `inherited` is the enclosing budget's, if that is on the same device.
runtime::Offloading choose_offloading(const Options& options, c10::Device device,
                                      runtime::Offloading inherited) {
  runtime::Offloading offloading = std::move(inherited);
  if (options.offload) {
    offloading.destination = transfer::open_destination(*options.offload, device);
    offloading.limit = offloading.destination->automatic_limit();
  }
  if (options.offload_limit && !options.offload_limit->is_automatic()) {
    if (!offloading.destination) {
      throw std::invalid_argument("offload_limit needs offload, which is 'host' or a folder");
    }
    offloading.limit = options.offload_limit->bytes().value_or(engine::kNoLimit);
  }
  offloading.covers_models = options.offload_model.value_or(offloading.covers_models);
  if (offloading.covers_models && !offloading.destination) {
    throw std::invalid_argument("offload_model needs offload, which is 'host' or a folder");
  }
  return offloading;
}

}  // namespace

void internal::validate(const Options& options) {
  apply(options, {});
  if (options.device) resolve_device(options.device);
}

std::optional<std::int64_t> internal::find_limit_bytes(const Limit& limit, const Options& options) {
  if (!limit.share()) return limit.bytes();
  const c10::Device device = resolve_device(options.device);
  prepare_device(device);
  const Lock lock;
  return find_bytes(limit, Runtime::get(lock, device), apply(options, {}));
}

void internal::check_may_set_budget() {
  TORCH_CHECK(!is_in_key_guard() || (has_set_a_budget && checkpoint_tensor::is_intercepting()),
              "set_memory_budget cannot begin a budget inside inference_mode or a backward hook, "
              "as PyTorch would switch it off when that ends. Call it before, or use a budget "
              "that ends there too: with torch_dtr.budget(...):");
}

void internal::prepare_device(c10::Device device) {
  initialize(device);
  bool is_first = false;
  {
    const Lock lock;
    auto* accelerator = dynamic_cast<device::Accelerator*>(&Runtime::get(lock, device).device());
    is_first = budgets(lock).devices.insert(device).second;
    if (is_first && accelerator != nullptr) hooks::hook_allocator(*accelerator);
  }
  // A device's backend may have brought kernels of its own.
  hooks::hook_operators(/*thorough=*/is_first);
}

Limit::Limit(const std::string& text)
    : bytes_(engine::parse_size(text)), share_(engine::parse_percentage(text)),
      automatic_(text == "auto"), minimal_(text == "min") {
  if (bytes_ || share_ || automatic_ || minimal_) return;
  throw std::invalid_argument(
      "'" + text + "' is not a limit; give " + std::string(engine::kSizeForms) +
      ", a share of the device up to '100%', 'auto' for what the device has "
      "room for, 'min' for the least that the step can have, or None for "
      "no limit");
}

Budget::Budget(const Limit& limit, const Options& options) {
  thread_local const ExitWatch watch;
  runtime::discard_failed_backward();
  const Opener opener = this_opener();
  Settings settings;
  std::optional<c10::Device> outer_device;
  {
    const Lock lock;
    const Scope* outer = innermost_of(lock, opener);
    settings = apply(options, outer != nullptr ? outer->settings : Settings());
    if (outer != nullptr) outer_device = outer->device;
  }
  const c10::Device device =
      internal::resolve_device(options.device ? options.device : outer_device);
  internal::prepare_device(device);
  settings.offloading = choose_offloading(
      options, device, device == outer_device ? settings.offloading : runtime::Offloading());

  const Lock lock;
  Runtime& runtime = Runtime::get(lock, device);
  settings.limit = find_bytes(limit, runtime, settings).value_or(engine::kNoLimit);
  settings.automatic = limit.is_automatic();
  if (settings.automatic) {
    settings.limit = device.is_meta() ? settings.profile->memory : runtime.device().capacity();
  }
  settings.minimal = limit.is_minimal();
  if (settings.minimal) settings.limit = runtime.least_limit();
  scope_ = std::make_shared<Scope>(Scope{
      .device = device, .settings = settings, .opener = opener, .steps_to_log = options.log_steps});
  if (settings.limit != engine::kNoLimit) scope_->stats.limit_bytes = settings.limit;
  const auto named_earlier = std::exchange(budgets(lock).next_log, std::nullopt);
  runtime.open(scope_, options.log ? options.log : named_earlier);
  budgets(lock).open.push_back(scope_);
  runtime::start_intercepting();
}

Budget::~Budget() {
  try {
    if (std::uncaught_exceptions() > scope_->exceptions && scope_->open) {
      internal::note_failure(scope_->device);
    }
    close();
  } catch (const std::exception& error) {
    TORCH_WARN("torch_dtr: ", error.what());
  }
}

void Budget::close() {
  if (is_process_exiting) {
    const Lock lock;
    return Runtime::get(lock, scope_->device).end_log(*scope_);
  }
  runtime::discard_failed_backward();
  const Lock lock;
  const auto stop = c10::make_scope_exit([] {
    if (!Runtime::any_active()) runtime::stop_intercepting();
  });
  if (!scope_->open) return;
  Runtime& runtime = Runtime::get(lock, scope_->device);
  runtime.close(*scope_);
  runtime.finish_input_checks(/*waits=*/false);
}

c10::Device Budget::device() const { return scope_->device; }

Stats Budget::stats() const {
  const Lock lock;
  Runtime::get(lock, scope_->device).scopes().update_statistics();
  Stats stats = scope_->stats;
  if (scope_->settings.minimal)
    stats.limit_bytes = std::max(scope_->settings.limit, stats.peak_bytes);
  return stats;
}

Explanation Budget::explain() const {
  const Lock lock;
  return Runtime::get(lock, scope_->device).census().explain_peak(*scope_);
}

std::shared_ptr<Budget> set_memory_budget(const Limit& limit, const Options& options) {
  internal::validate(options);
  internal::check_may_set_budget();
  // A budget that is never unset must still leave a complete log.
  [[maybe_unused]] static const int kRegistered = std::atexit([] {
    is_process_exiting = true;  // This thread may have no ExitWatch.
    replace_unscoped(nullptr);
  });
  unset_memory_budget();
  auto budget = std::make_shared<Budget>(limit, options);
  replace_unscoped(budget);
  has_set_a_budget = true;
  return budget;
}

void unset_memory_budget() {
  // A guard that is open now will put our dispatch key back.
  if (!is_in_key_guard()) has_set_a_budget = false;
  if (const auto budget = replace_unscoped(nullptr)) budget->close();
}

Paused::Paused() : pauses_(runtime::pauses_of_this_thread()) { ++*pauses_; }

void Paused::close() {
  if (pauses_) --*std::exchange(pauses_, nullptr);
}

std::int64_t memory_allocated(std::optional<c10::Device> device) {
  runtime::discard_failed_backward();
  if (!device) {
    const Opener opener = this_opener();
    const Lock lock;
    if (const Scope* scope = innermost_of(lock, opener)) device = scope->device;
  }
  const c10::Device resolved = internal::resolve_device(device);
  initialize(resolved);
  const Lock lock;
  device::Device& counter = Runtime::get(lock, resolved).device();
  counter.sweep(true);
  return counter.bytes_in_use();
}

void new_log(const std::string& path) {
  const Opener opener = this_opener();
  const Lock lock;
  const Scope* scope = innermost_of(lock, opener);
  // Backward hooks run on autograd's threads, which have no scope of their own.
  if (scope == nullptr && !budgets(lock).open.empty()) scope = budgets(lock).open.back().get();
  if (scope != nullptr) {
    Runtime& runtime = Runtime::get(lock, scope->device);
    const std::shared_ptr<Scope> logging = runtime.scopes().logging_scope();
    runtime.start_log(*logging, path);
  } else {
    budgets(lock).next_log = path;
  }
}

void annotate_log(std::string_view text) {
  const Lock lock;
  for (Runtime* runtime : Runtime::all(lock)) runtime->scopes().annotate(text);
}

void allow_replay(const std::string& name) { hooks::allow_replay(name); }

}  // namespace dtr
