// The library's place in the process: loading, forking and the interpreter.
#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <pthread.h>

#include "api/internal.h"
#include "device/cpu.h"
#include "overloads/call.h"
#include "overloads/registration.h"

namespace dtr::internal {
namespace {

using checkpoint_tensor::Lock;
using checkpoint_tensor::Runtime;

void before_fork() {
  checkpoint_tensor::lock_before_fork();
  device::lock_cpu_allocator();
}

void after_fork() {
  device::unlock_cpu_allocator();
  checkpoint_tensor::unlock_after_fork();
}

void after_fork_in_child() {
  after_fork();
  const Lock lock;
  checkpoint_tensor::note_forked_child();
  for (Runtime* runtime : Runtime::all()) runtime->after_fork_in_child();
}

int count_devices(c10::DeviceType type) {
  // The hooks come first: where there is no GPU, FakeTensorMode installs a guard that claims one.
  if (type == c10::kCUDA && !at::hasCUDA()) return 0;
  return c10::impl::hasDeviceGuardImpl(type) ? c10::impl::getDeviceGuardImpl(type)->deviceCount()
                                             : 0;
}

// At load, so that the CPU's count includes the models that are built before the first budget.
[[maybe_unused]] const bool kLoaded = [] {
  device::cpu();
  return pthread_atfork(before_fork, after_fork, after_fork_in_child) == 0;
}();

}  // namespace

void set_interpreter_hooks(const InterpreterHooks& hooks) {
  checkpoint_tensor::set_refusal_hook(hooks.make_refusal);
  checkpoint_tensor::set_blocking_hook(hooks.block_on);
}

void before_resize(const c10::Storage& storage) {
  c10::StorageImpl* impl = storage.unsafeGetStorageImpl();
  if (Runtime::any_active()) Runtime::before_write({&impl, 1});
}

void note_lent(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  const Lock lock;
  if (storage) checkpoint_tensor::HeldInputs::note_lent(storage);
}

void flush_logs() {
  const Lock lock;
  for (Runtime* runtime : Runtime::all()) runtime->scopes().flush_logs();
}

void set_evict_after_every_call(bool on) { overloads::set_evict_after_every_call(on); }

std::string describe_operator(const std::string& name) {
  return std::string(overloads::describe_operator(name));
}

std::int64_t history_size() {
  const Lock lock;
  std::size_t size = 0;
  for (Runtime* runtime : Runtime::all()) {
    size += runtime->engine().values().size() + runtime->engine().operator_count();
  }
  return static_cast<std::int64_t>(size);
}

c10::Device resolve_device(std::optional<c10::Device> device) {
  if (!device) {
    const auto accelerator = at::accelerator::getAccelerator();
    device = accelerator && count_devices(*accelerator) > 0 ? *accelerator : c10::kCPU;
  }
  if (device->is_cpu() || device->is_meta()) return device->type();
  const int count = count_devices(device->type());
  if (count == 0 || device->index() >= count) {
    throw std::invalid_argument(
        c10::str("there is no device ", *device, "; this process has ", count, " of that type"));
  }
  return device->has_index() ? *device : c10::impl::getDeviceGuardImpl(device->type())->getDevice();
}

}  // namespace dtr::internal
