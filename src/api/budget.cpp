#include <dtr/dtr.h>

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "api/internal.h"
#include "checkpoint_tensor/interception.h"
#include "checkpoint_tensor/lock.h"
#include "checkpoint_tensor/runtime.h"
#include "engine/sizes.h"
#include "overloads/registration.h"

namespace dtr {
namespace {

using checkpoint_tensor::Lock;
using checkpoint_tensor::Runtime;
using checkpoint_tensor::Scope;
using checkpoint_tensor::Settings;

// Guarded by the runtime's lock, and never destroyed.
struct Budgets {
  std::vector<std::shared_ptr<Scope>> open;
  std::shared_ptr<Budget> unscoped;
  std::optional<std::string> next_log;
  std::unordered_set<c10::Device> devices;  // That have had a budget.
};

Budgets& budgets() {
  static auto* const state = new Budgets;
  std::erase_if(state->open, [](const auto& scope) { return !scope->open; });
  return *state;
}

Scope* innermost_of_this_thread() {
  for (const auto& scope : std::views::reverse(budgets().open)) {
    if (scope->thread == std::this_thread::get_id()) return scope.get();
  }
  return nullptr;
}

// Backward hooks run on autograd's threads, which have no scope of their own.
Scope* current_scope() {
  Scope* own = innermost_of_this_thread();
  return own != nullptr || budgets().open.empty() ? own : budgets().open.back().get();
}

Settings apply(const Options& options, Settings settings) {
  if (options.policy) settings.policy = engine::find_policy(*options.policy).name;
  if (options.profile) settings.profile = &device::find_profile(*options.profile);
  settings.strict = options.strict.value_or(settings.strict);
  settings.max_slowdown = options.max_slowdown.value_or(settings.max_slowdown);
  settings.min_bytes = options.min_bytes.value_or(settings.min_bytes);
  settings.replay_nondeterministic =
      options.replay_nondeterministic.value_or(settings.replay_nondeterministic);
  if (!(settings.max_slowdown >= 1)) {
    throw std::invalid_argument("max_slowdown must be at least 1; infinity switches the check off");
  }
  if (settings.min_bytes < 0) throw std::invalid_argument("min_bytes must not be negative");
  return settings;
}

}  // namespace

void internal::validate(const Options& options) {
  apply(options, {});
  if (options.device) resolve_device(options.device);
}

Limit::Limit(const std::string& text)
    : bytes_(engine::parse_size(text)), automatic_(text == "auto") {
  if (bytes_ || automatic_) return;
  throw std::invalid_argument("'" + text + "' is not a limit; give " +
                              std::string(engine::kSizeForms) +
                              ", 'auto' for what the device has room for, or None for no limit");
}

Budget::Budget(const Limit& limit, const Options& options) {
  const Lock lock;
  const Scope* outer = innermost_of_this_thread();
  Settings settings = apply(options, outer != nullptr ? outer->settings : Settings());
  const c10::Device device = outer != nullptr && !options.device
                                 ? outer->device
                                 : internal::resolve_device(options.device);
  Runtime& runtime = Runtime::get(device);
  // A device's backend may have brought kernels of its own.
  overloads::register_overloads(/*thorough=*/budgets().devices.insert(device).second);

  settings.limit = limit.bytes().value_or(engine::kNoLimit);
  settings.automatic = limit.is_automatic();
  if (settings.automatic) {
    settings.limit = device.is_meta() ? settings.profile->memory : runtime.device().capacity();
  }
  scope_ = std::make_shared<Scope>(Scope{.device = device, .settings = settings});
  if (settings.limit != engine::kNoLimit) scope_->stats.limit_bytes = settings.limit;
  const auto named_earlier = std::exchange(budgets().next_log, std::nullopt);
  runtime.open(scope_, options.log ? options.log : named_earlier);
  budgets().open.push_back(scope_);
  checkpoint_tensor::start_intercepting();
}

Budget::~Budget() {
  try {
    close();
  } catch (const std::exception& error) {
    TORCH_WARN("torch_dtr: ", error.what());
  }
}

void Budget::close() {
  const Lock lock;
  if (scope_->open) Runtime::get(scope_->device).close(*scope_);
  if (!Runtime::any_active()) checkpoint_tensor::stop_intercepting();
}

Stats Budget::stats() const {
  const Lock lock;
  Runtime::get(scope_->device).update_statistics();
  return scope_->stats;
}

std::shared_ptr<Budget> set_memory_budget(const Limit& limit, const Options& options) {
  internal::validate(options);
  // A budget that is never unset must still leave a complete log.
  [[maybe_unused]] static const int kRegistered = std::atexit([] {
    const Lock lock;
    budgets().unscoped.reset();
  });
  const Lock lock;
  unset_memory_budget();
  return budgets().unscoped = std::make_shared<Budget>(limit, options);
}

void unset_memory_budget() {
  const Lock lock;
  if (const auto budget = std::exchange(budgets().unscoped, nullptr)) budget->close();
}

std::int64_t memory_allocated(std::optional<c10::Device> device) {
  const Lock lock;
  const Scope* scope = device ? nullptr : innermost_of_this_thread();
  const c10::Device resolved = scope != nullptr ? scope->device : internal::resolve_device(device);
  device::Device& counter = Runtime::get(resolved).device();
  counter.sweep(true);
  return counter.bytes_in_use();
}

void new_log(const std::string& path) {
  const Lock lock;
  if (const Scope* scope = current_scope()) {
    Runtime& runtime = Runtime::get(scope->device);
    runtime.start_log(*runtime.scopes().logging_scope(), path);
  } else {
    budgets().next_log = path;
  }
}

void annotate_log(std::string_view text) {
  const Lock lock;
  for (Runtime* runtime : Runtime::all()) runtime->scopes().annotate(text);
}

void allow_replay(const std::string& name) { overloads::allow_replay(name); }

}  // namespace dtr
