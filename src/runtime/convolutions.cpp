#include "runtime/convolutions.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <atomic>

#include "checkpoint_tensor/kernel_scope.h"
#include "locking/lock.h"
#include "replay/recipe.h"
#include "replay/running_convolution.h"
#include "runtime/autograd_clock.h"

namespace dtr::runtime {
namespace {

using checkpoint_tensor::KernelScope;
using replay::RunningConvolution;

enum class OwnBackward : std::uint8_t { kNo, kWanted, kSwitchedOn };
thread_local OwnBackward own_backward = OwnBackward::kNo;

bool has_recipe_with(const engine::Engine& engine, std::uint64_t engine_key) {
  return std::ranges::any_of(engine.values(), [&](const engine::Value* value) {
    if (value->producer == nullptr) return false;
    const auto& convolution = replay::Recipe::of(*value->producer).convolution;
    return convolution.engine_key == engine_key && convolution.thread == this_thread_number();
  });
}

}  // namespace

void rethrow_shortage(const engine::Engine& engine, const Scopes& scopes,
                      device::Accelerator& device) {
  const RunningConvolution* running = RunningConvolution::on_this_thread();
  if (running == nullptr) {
    // A thread without a budget runs its convolutions unseen.
    if (!KernelScope::active() && !checkpoint_tensor::is_intercepting())
      device.note_failure_shown();
    throw;
  }
  const auto lock = device.lock_for_allocation();
  if (!lock || running->run == RunningConvolution::Run::kReplay ||
      has_recipe_with(engine, running->engine_key)) {
    throw KernelScope::Abort();
  }
  // Plain PyTorch takes another engine on a full card, and so may we. But a limit that the user has
  // set must not change the bits.
  const bool refused = KernelScope::was_refused();
  const Scope* scope = scopes.governing();
  if (refused && (scope == nullptr || !scope->settings.automatic)) throw KernelScope::Abort();
  device.note_failure_shown();
  if (!refused) throw;
  KernelScope::allow_fallback();
  C10_THROW_ERROR(OutOfMemoryError, "torch_dtr: there is no room for this workspace");
}

// Threads choose alike until one times the engines or lacks memory.
void check_same_engine(const engine::Operator& op, const device::Accelerator& device) {
  const auto& convolution = replay::Recipe::of(op).convolution;
  if (convolution.thread == 0 || convolution.thread == this_thread_number()) return;
  TORCH_CHECK(
      !convolution.is_tuned && !device.has_shown_a_failure(),
      "torch_dtr cannot recompute a result of ", op.name,
      " on another thread than the one that computed it, where cuDNN may choose another "
      "engine, with other rounding. Call backward() on the thread of the forward pass, with no "
      "set_multithreading_enabled block ending in between; or "
      "set torch.backends.cudnn.benchmark = False, or pass replay_nondeterministic=True.");
}

std::uint64_t this_thread_number() {
  static std::atomic<std::uint64_t> threads = 0;
  thread_local const std::uint64_t number = ++threads;
  return number;
}

void keep_backward_on_this_thread() {
  if (own_backward == OwnBackward::kNo) own_backward = OwnBackward::kWanted;
  renew_backward_on_this_thread();
}

void renew_backward_on_this_thread() {
  if (own_backward == OwnBackward::kNo) return;
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  if (!state.get_multithreading_enabled()) return;
  state.set_multithreading_enabled(false);
  own_backward = OwnBackward::kSwitchedOn;
}

bool release_backward_from_this_thread() {
  if (own_backward == OwnBackward::kSwitchedOn) {
    // Both put the thread's old state back when they end.
    if (is_in_backward() || c10::InferenceMode::is_enabled()) return false;
    c10::AutogradState::get_tls_state().set_multithreading_enabled(true);
  }
  own_backward = OwnBackward::kNo;
  return true;
}

}  // namespace dtr::runtime
