#include "runtime/scope/interception.h"

#include <c10/core/InferenceMode.h>

#include "checkpoint_tensor/kernel_scope.h"
#include "runtime/scope/autograd_clock.h"

namespace dtr::runtime {
namespace {

std::atomic<bool> any_thread_has_paused = false;

enum class OwnBackward : std::uint8_t { kNo, kWanted, kSwitchedOn };
thread_local OwnBackward own_backward = OwnBackward::kNo;

}  // namespace

void start_intercepting() {
  c10::impl::tls_set_dispatch_key_included(checkpoint_tensor::kDispatchKey, true);
}

// If the thread cannot give up its own backward passes yet, its next operator comes back here.
void stop_intercepting() {
  if (own_backward == OwnBackward::kSwitchedOn) {
    // Both put the thread's old state back when they end.
    if (is_in_backward() || c10::InferenceMode::is_enabled()) return;
    c10::AutogradState::get_tls_state().set_multithreading_enabled(true);
  }
  own_backward = OwnBackward::kNo;
  c10::impl::tls_set_dispatch_key_included(checkpoint_tensor::kDispatchKey, false);
}

const std::shared_ptr<std::atomic<int>>& pauses_of_this_thread() {
  thread_local const auto pauses = std::make_shared<std::atomic<int>>(0);
  any_thread_has_paused.store(true, std::memory_order_relaxed);
  return pauses;
}

bool is_paused() {
  return any_thread_has_paused.load(std::memory_order_relaxed) && *pauses_of_this_thread() > 0;
}

void run_backward_on_this_thread() {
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

}  // namespace dtr::runtime
