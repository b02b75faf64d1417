#include "overloads/call.h"

#include "checkpoint_tensor/exposure.h"
#include "checkpoint_tensor/kernel_scope.h"
#include "engine/contract.h"
#include "locking/lock.h"
#include "overloads/first_run.h"
#include "overloads/offloading.h"
#include "overloads/open_call.h"
#include "runtime/autograd_clock.h"

namespace dtr::overloads {
namespace {

using runtime::Runtime;

std::atomic<int> evict_after_every_call = 0;  // How many blocks have asked for it.

// The device that gets the results; failing that, one that has a stake in an argument.
Runtime* choose_runtime(const Call& call) {
  if (const auto target = call.device_argument()) {
    if (Runtime* runtime = Runtime::find_active(*target)) return runtime;
  }
  Runtime* chosen = nullptr;
  for (const Argument& argument : call.tensors) {
    if (argument.storage() == nullptr) continue;
    const c10::Device device = argument.storage()->device();
    Runtime* runtime = Runtime::find_active(device);
    if (runtime != nullptr && (!device.is_cpu() || argument.written)) return runtime;
    if (chosen == nullptr) chosen = runtime;
  }
  return chosen;
}

// A copy to another device takes other time and memory than the same copy from it.
std::uint64_t with_direction(std::uint64_t hash, const Call& call, c10::Device device) {
  return call.device_argument().value_or(device) != device ? hash + 1 : hash;
}

// False if the runtime has stopped since it was chosen.
bool run_under(Runtime& runtime, Call& call) {
  const locking::Lock lock;
  if (!runtime.is_active()) return false;
  if (runtime.offloadables().has_ever_put_one_off()) adopt_awaited_arguments(call, runtime);
  const Circumstances circumstances(runtime, call);
  {
    // 1. Classify the call, make its writes safe, and recompute and lock its inputs. The lock is
    // free during each replay and each wait, so other threads may change things in this step.
    OpenCall open(call, circumstances);
    open.prepare();
    // 2. Run PyTorch's kernel, without the lock. An allocation that would pass the limit comes
    // back to Limiter::admit, by way of the device's allocator, and that evicts. A call that is too
    // large for the limit may run by rows instead.
    FirstRun run = open.run();
    // 3. Adopt the results as checkpoint tensors, if the verdict still allows it.
    open.finish(run);
    // 4. The destructor unlocks the inputs, also if any step above has thrown.
  }
  if (evict_after_every_call > 0) runtime.storages().evict_all();
  return true;
}

}  // namespace

void run_call(Call& call) {
  runtime::discard_failed_backward();
  Runtime* runtime = choose_runtime(call);
  if (runtime != nullptr && run_under(*runtime, call)) return;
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
  Call call{info, keys, std::span(stack).last(info.argument_count), Lifetime::kEndsInKernel,
            kernel};
  run_call(call);
}

bool Call::is_exposed(const Argument& argument, const checkpoint_tensor::HeldInputs& held) const {
  return checkpoint_tensor::is_exposed(
      argument.tensor(), {.is_held_in_place = held.find(argument.storage()) != nullptr,
                          .may_be_a_weight = info.arithmetic != OperatorInfo::Arithmetic::kLittle});
}

std::optional<c10::Device> Call::device_argument() const {
  if (info.device == OperatorInfo::kAbsent || !values[info.device].isDevice()) return {};
  const c10::Device target = values[info.device].toDevice();
  if (target.is_cpu() || target.is_meta()) return target.type();
  if (!c10::impl::hasDeviceGuardImpl(target.type())) return target;  // PyTorch will refuse it.
  return target.has_index() ? target : c10::impl::getDeviceGuardImpl(target.type())->getDevice();
}

Circumstances::Circumstances(Runtime& runtime, const Call& call)
    : runtime(runtime),
      device(runtime.device().id()),
      position(runtime::take_autograd_position()),
      stream(runtime.device().current_stream()),
      capturing(stream && runtime.accelerator()->is_capturing(*stream)),
      reads_checkpoints(call.tensors.any([](const Argument& a) { return a.tracked() != nullptr; })),
      causal(call.info.causal != OperatorInfo::kAbsent && call.values[call.info.causal].toBool()),
      signature(with_direction(signature_of(call.info, call.tensors, call.values), call, device)),
      known(runtime.costs().calls.find(signature)) {
  DTR_REQUIRE(locking::is_locked());
  if (!stream || known.is_timed()) return;
  family = with_direction(family_of(call.info, call.tensors, call.values), call, device);
  // A first call is not timed: it sets libraries up, and its shapes may never come again.
  takes_stopwatch =
      !capturing && known.calls > 0 && runtime.costs().calibration.wants_timing(family);
}

void set_evict_after_every_call(bool on) { evict_after_every_call += on ? 1 : -1; }

}  // namespace dtr::overloads
