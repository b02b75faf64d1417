#include "checkpoint_tensor/convolutions.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <atomic>

#include "checkpoint_tensor/autograd_clock.h"
#include "checkpoint_tensor/interception.h"
#include "checkpoint_tensor/record.h"

namespace dtr::checkpoint_tensor {
namespace {

thread_local ConvolutionScope* running_convolution = nullptr;

enum class OwnBackward : std::uint8_t { kNo, kWanted, kSwitchedOn };
thread_local OwnBackward own_backward = OwnBackward::kNo;

bool has_record_with(const engine::Engine& engine, std::uint64_t engine_key) {
  return std::ranges::any_of(engine.values(), [&](const engine::Value* value) {
    if (value->producer == nullptr) return false;
    const auto& record = static_cast<const Record&>(*value->producer->payload);
    return record.engine_key == engine_key && record.thread == this_thread_number();
  });
}

}  // namespace

ConvolutionScope::ConvolutionScope(std::uint64_t engine_key, Run run)
    : outer_(std::exchange(running_convolution, this)), engine_key_(engine_key), run_(run) {}

ConvolutionScope::~ConvolutionScope() { running_convolution = outer_; }

void ConvolutionScope::rethrow_shortage(const engine::Engine& engine, const Scope* scope,
                                        device::Accelerator& device) {
  const ConvolutionScope* running = running_convolution;
  if (running == nullptr) {
    // A thread without a budget runs its convolutions unseen.
    if (!KernelScope::active() && !is_intercepting()) device.note_failure_shown();
    throw;
  }
  if (running->run_ == Run::kReplay || has_record_with(engine, running->engine_key_)) {
    throw KernelScope::Abort();
  }
  // Plain PyTorch takes another engine on a full card, and so may we. But a limit that the user has
  // set must not change the bits.
  const bool refused = KernelScope::was_refused();
  if (refused && (scope == nullptr || !scope->settings.automatic)) throw KernelScope::Abort();
  device.note_failure_shown();
  if (!refused) throw;
  KernelScope::allow_fallback();
  C10_THROW_ERROR(OutOfMemoryError, "torch_dtr: there is no room for this workspace");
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
    if (current_backward_task() >= 0 || c10::InferenceMode::is_enabled()) return false;
    c10::AutogradState::get_tls_state().set_multithreading_enabled(true);
  }
  own_backward = OwnBackward::kNo;
  return true;
}

}  // namespace dtr::checkpoint_tensor
