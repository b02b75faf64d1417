#include "hooks/operators.h"

#include <fnmatch.h>
#include <torch/library.h>

#include <algorithm>

#include "checkpoint_tensor/kernel_scope.h"
#include "hooks/special_kernels.h"
#include "operators/quirks.h"
#include "overloads/call.h"
#include "overloads/lists.h"
#include "overloads/unboxed.h"
#include "overloads/view.h"
#include "replay/silence.h"
#include "runtime/diagnosis/verdict_text.h"
#include "runtime/runtime.h"

namespace dtr::hooks {
namespace {

using c10::DispatchKey;
using checkpoint_tensor::kDispatchKey;
using checkpoint_tensor::kKeysBelow;
using operators::OperatorInfo;

// The dispatcher calls its listeners with its own mutex held, so they only take notes.
class Listener final : public c10::OpRegistrationListener {
 public:
  void onOperatorRegistered(const c10::OperatorHandle& op) override { note(op); }
  void onOperatorDeregistered(const c10::OperatorHandle& op) override { note(op); }

  std::vector<c10::OperatorName> take() {
    const std::scoped_lock lock(mutex_);
    has_notes = false;
    return std::exchange(changed_, {});
  }

  static inline std::atomic<bool> has_notes = false;

 private:
  void note(const c10::OperatorHandle& op) {
    const std::scoped_lock lock(mutex_);
    changed_.push_back(op.operator_name());
    has_notes = true;
  }

  std::mutex mutex_;
  std::vector<c10::OperatorName> changed_;
};

void intercept(const OperatorInfo& info, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  keys = keys & kKeysBelow;
  if (!runtime::Runtime::is_interception_needed() ||
      info.treatment == OperatorInfo::Treatment::kDecompose) {
    info.handle.redispatchBoxed(keys, &stack);
  } else if (info.treatment == OperatorInfo::Treatment::kView) {
    overloads::run_view(info, keys, stack);
  } else if (info.has(operators::kTreatsRowsApart)) {
    overloads::run_list_call(info, keys, stack);
  } else {
    overloads::run_boxed_call(info, keys, stack);
  }
}

void intercept_unregistered(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                            torch::jit::Stack* stack);

class Overload final : public c10::OperatorKernel {
 public:
  explicit Overload(const OperatorInfo& info) : info_(info) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    // A change may be to this very operator.
    if (Listener::has_notes) {
      intercept_unregistered(op, keys, stack);
    } else {
      intercept(info_, keys, *stack);
    }
  }

 private:
  const OperatorInfo& info_;
};

void run_composite(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
}

// Not the runtime's lock: the dispatcher's own mutex may be held by a thread that wants the GIL.
locking::WatchedMutex& registry_mutex() {
  static auto* const mutex = new locking::WatchedMutex;
  return *mutex;
}

bool is_composite(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
}

bool has_backend_kernel(const c10::OperatorHandle& op) {
  constexpr std::array kKeys{DispatchKey::CPU,
                             DispatchKey::CUDA,
                             DispatchKey::XPU,
                             DispatchKey::MPS,
                             DispatchKey::PrivateUse1,
                             DispatchKey::Meta,
                             DispatchKey::CompositeExplicitAutograd,
                             DispatchKey::CompositeExplicitAutogradNonFunctional};
  return std::ranges::any_of(kKeys,
                             [&](DispatchKey key) { return op.hasKernelForDispatchKey(key); });
}

// Guarded by registry_mutex(), and never destroyed.
class Registry {
 public:
  static Registry& instance() {
    static auto* const registry = new Registry;
    return *registry;
  }

  void update(bool thorough) {
    std::vector<c10::OperatorName> names = std::exchange(without_kernels_, {});
    for (c10::OperatorName& name : listener_->take()) {
      // It may have come back with another schema, which is not the one that was promised.
      entries_.erase(c10::toString(name));
      names.push_back(std::move(name));
    }
    if (thorough) names = dispatcher().getAllOpNames();
    for (const c10::OperatorName& name : names) {
      if (const auto op = dispatcher().findSchema(name)) add(*op);
    }
  }

  OperatorInfo& info(const c10::OperatorHandle& op) { return *entry(op).info; }

  // Trusts the operators that match, now and when they are defined later.
  void trust_pattern(const std::string& pattern) {
    trusted_patterns_.push_back(pattern);
    for (auto& [name, entry] : entries_) update_trust(entry);
  }

  void trust(const c10::OperatorHandle& op) {
    entry(op).is_allowed = true;
    update_trust(entry(op));
  }

  void set_unchecked(std::vector<std::string> unchecked) {
    unchecked_ = std::move(unchecked);
    for (auto& [name, entry] : entries_) update_trust(entry);
  }

 private:
  struct Entry {
    OperatorInfo* info = nullptr;  // Never freed: recipes and running calls refer to it.
    std::vector<c10::RegistrationHandleRAII> registrations;
    bool is_allowed = false;
  };

  static c10::Dispatcher& dispatcher() { return c10::Dispatcher::singleton(); }

  Registry() {
    auto listener = std::make_unique<Listener>();
    listener_ = listener.get();
    permanent_.push_back(dispatcher().addRegistrationListener(std::move(listener)));
    permanent_.push_back(dispatcher().registerFallback(
        kDispatchKey, c10::KernelFunction::makeFromBoxedFunction<&intercept_unregistered>(),
        "torch_dtr"));
    keep_composite_for_other_backends(hook_set_data(), permanent_);
    const replay::Silence silence;  // PyTorch warns of any kernel that replaces another.
    hook_factories();
    hook_sparse_products();
  }

  // Our key shares its autograd key with sparse and quantized tensors, for which a kernel of ours
  // on a composite operator would make the dispatcher refuse to choose.
  static void keep_composite_for_other_backends(const c10::OperatorHandle& op,
                                                std::vector<c10::RegistrationHandleRAII>& handles) {
    if (op.hasKernelForDispatchKey(DispatchKey::AutogradOther)) return;
    handles.push_back(
        register_kernel(op.operator_name(), DispatchKey::AutogradOther,
                        c10::KernelFunction::makeFromBoxedFunction<&run_composite>()));
  }

  Entry& entry(const c10::OperatorHandle& op) {
    Entry& entry = entries_[c10::toString(op.operator_name())];
    if (entry.info == nullptr) {
      entry.info = new OperatorInfo(op);
      update_trust(entry);
    }
    return entry;
  }

  void update_trust(const Entry& entry) const {
    OperatorInfo& info = *entry.info;
    const std::string name(info.name.substr(0, info.name.find('.')));
    const auto matches = [&](const std::string& pattern) {
      return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
    };
    const bool is_checked = !unchecked_ || std::ranges::none_of(*unchecked_, matches);
    info.has_unknown_kernel = info.is_builtin && !is_checked;
    // Without Python, nothing says which release of a library this is.
    info.trusted =
        info.is_builtin || entry.is_allowed ||
        (info.has(operators::kKnownPure) && unchecked_ && is_checked) ||
        (!info.has(operators::kTakesArguments) && std::ranges::any_of(trusted_patterns_, matches));
  }

  void add(const c10::OperatorHandle& op) {
    if (op.hasKernelForDispatchKey(kDispatchKey)) return;
    if (!has_backend_kernel(op)) {
      // We see the parts of a composite operator. One that has no kernel yet may become composite.
      const bool builtin = op.operator_name().name.starts_with("aten::");
      if (!is_composite(op) && !builtin) without_kernels_.push_back(op.operator_name());
      return;
    }
    Entry& added = entry(op);
    if (is_composite(op)) keep_composite_for_other_backends(op, added.registrations);
    std::optional<c10::KernelFunction> kernel = overloads::make_unboxed_kernel(*added.info);
    if (!kernel) {
      kernel = c10::KernelFunction::makeFromBoxedKernel(
          c10::BoxedKernel::makeFromFunctor(std::make_unique<Overload>(*added.info)));
    }
    added.registrations.push_back(
        register_kernel(op.operator_name(), kDispatchKey, std::move(*kernel)));
  }

  Listener* listener_ = nullptr;
  std::vector<c10::RegistrationHandleRAII> permanent_;
  std::unordered_map<std::string, Entry> entries_;
  std::vector<c10::OperatorName> without_kernels_;
  std::vector<std::string> trusted_patterns_;
  std::optional<std::vector<std::string>> unchecked_;
};

void intercept_unregistered(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                            torch::jit::Stack* stack) {
  const OperatorInfo* info = nullptr;
  {
    const std::scoped_lock lock(registry_mutex());
    Registry::instance().update(false);
    info = &Registry::instance().info(op);
  }
  intercept(*info, keys, *stack);
}

}  // namespace

void hook_operators(bool thorough) {
  const std::scoped_lock lock(registry_mutex());
  Registry::instance().update(thorough);
}

void allow_replay(const std::string& name) {
  if (name.find("::") == std::string::npos) {
    throw std::invalid_argument("there is no operator '" + name +
                                "'; name it as 'namespace::name', or many as 'namespace::*'");
  }
  if ((operators::quirks_of(name) & operators::kTakesArguments) != 0 &&
      !name.starts_with("aten::")) {
    throw std::invalid_argument(name + " communicates or manages memory, and is never replayed");
  }
  const std::scoped_lock lock(registry_mutex());
  Registry::instance().update(false);
  if (name.find_first_of("*?[") != std::string::npos)
    return Registry::instance().trust_pattern(name);
  bool found = false;
  for (const c10::OperatorName& overload : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op =
        overload.name == name ? c10::Dispatcher::singleton().findSchema(overload) : std::nullopt;
    if (!op) continue;
    Registry::instance().trust(*op);
    found = true;
  }
  if (!found) {
    throw std::invalid_argument("there is no operator '" + name +
                                "'; define it first, and name it as 'namespace::name'");
  }
}

void set_unchecked_operators(std::vector<std::string> patterns) {
  const std::scoped_lock lock(registry_mutex());
  Registry::instance().set_unchecked(std::move(patterns));
}

std::string describe_operator(const std::string& name) {
  const auto dot = name.find('.');
  const auto op = c10::Dispatcher::singleton().findSchema(
      {name.substr(0, dot), dot == std::string::npos ? "" : name.substr(dot + 1)});
  if (!op) throw std::invalid_argument("there is no operator '" + name + "'");
  if (is_composite(*op) && !has_backend_kernel(*op)) return "decomposed";
  const std::scoped_lock lock(registry_mutex());
  Registry::instance().update(false);
  const OperatorInfo& info = Registry::instance().info(*op);
  if (info.treatment == OperatorInfo::Treatment::kView) return "view";
  if (info.treatment == OperatorInfo::Treatment::kDecompose) return "decomposed";
  const runtime::Verdict verdict = runtime::classify_operator(info);
  if (verdict != runtime::Verdict::kRecorded) return "resident: " + std::string(describe(verdict));
  return info.has(operators::kRacyOnThreads) ? "replayed if deterministic" : "replayed";
}

void lock_operators() { registry_mutex().lock(); }
void unlock_operators() { registry_mutex().unlock(); }

}  // namespace dtr::hooks
