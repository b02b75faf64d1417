#include "overloads/call.h"

#include "checkpoint_tensor/kernel_scope.h"
#include "runtime/runtime.h"
#include "runtime/scope/autograd_clock.h"
#include "runtime/scope/interception.h"

namespace dtr::overloads {
namespace {

using runtime::Runtime;

std::atomic<int> evict_after_every_call = 0;  // How many blocks have asked for it.

// The device that gets the results; failing that, one that has a stake in an argument. Only those
// with an active runtime count.
std::optional<c10::Device> choose_device(const Call& call) {
  const auto target = call.device_argument();
  if (target && Runtime::is_active_on(*target)) return target;
  std::optional<c10::Device> chosen;
  for (const operators::Argument& argument : call.tensors) {
    if (argument.storage() == nullptr) continue;
    const c10::Device device = argument.storage()->device();
    if (!Runtime::is_active_on(device)) continue;
    if (!device.is_cpu() || argument.written) return device;
    chosen = device;
  }
  return chosen;
}

}  // namespace

void run_call(Call& call) {
  runtime::discard_failed_backward();
  if (const auto device = choose_device(call)) {
    const locking::Lock lock;
    // It may have stopped since it was chosen.
    if (Runtime* runtime = Runtime::find_active(lock, *device)) {
      runtime->run(call);
      if (evict_after_every_call > 0) runtime->storages().evict_all();
      // The call may have ended the lingering; see Note [Lingering].
      if (!Runtime::any_active()) runtime::stop_intercepting();
      return;
    }
  }
  const c10::impl::ExcludeDispatchKeyGuard exclude(checkpoint_tensor::kDispatchKey);
  call.kernel(nullptr);
}

void run_boxed_call(const OperatorInfo& info, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  const auto kernel = [&](std::vector<at::Tensor>* given) {
    if (given == nullptr) {
      info.handle.redispatchBoxed(keys, &stack);
    } else {
      torch::jit::drop(stack, info.argument_count);
      for (at::Tensor& result : *given) stack.emplace_back(std::move(result));
    }
    return std::span(stack).last(info.return_count);
  };
  Call call{info, keys, std::span(stack).last(info.argument_count),
            operators::Lifetime::kEndsInKernel, kernel};
  run_call(call);
}

void set_evict_after_every_call(bool on) { evict_after_every_call += on ? 1 : -1; }

}  // namespace dtr::overloads
