#include "api/internal.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>

#include "checkpoint_tensor/exposure.h"
#include "checkpoint_tensor/write_watch.h"
#include "hooks/operators.h"
#include "overloads/call.h"
#include "overloads/view.h"
#include "runtime/runtime.h"
#include "runtime/scope/autograd_threads.h"

namespace dtr::internal {
namespace {

using locking::Lock;
using runtime::Process;
using runtime::Runtime;

std::uint64_t (*task_hook)() = [] { return std::uint64_t{0}; };

std::vector<c10::StorageImpl*> storages_of(const std::vector<at::Tensor>& tensors) {
  std::vector<c10::StorageImpl*> storages;
  for (const at::Tensor& tensor : tensors) {
    if (auto* storage = checkpoint_tensor::peek_storage(tensor)) {
      storages.push_back(storage);
    }
  }
  return storages;
}

int count_devices(c10::DeviceType type) {
  // The hooks come first: where there is no GPU, FakeTensorMode installs a guard that claims one.
  if (type == c10::kCUDA && !at::hasCUDA()) return 0;
  return c10::impl::hasDeviceGuardImpl(type) ? c10::impl::getDeviceGuardImpl(type)->deviceCount()
                                             : 0;
}

}  // namespace

void set_interpreter_hooks(const InterpreterHooks& hooks) {
  runtime::set_refusal_hook(hooks.make_refusal);
  locking::set_gil_hooks(hooks.block_on, hooks.run_with_gil);
  task_hook = hooks.current_task;
  checkpoint_tensor::count_python_references = hooks.count_references;
}

std::uint64_t current_task() {
  DTR_REQUIRE(!locking::is_locked());
  return task_hook();
}

void before_reallocation(const c10::Storage& storage) {
  if (!Runtime::any_active()) return;
  const Lock lock;
  Process::get(lock).writes.before_outside_write(*storage.unsafeGetStorageImpl(),
                                                 runtime::Verdict::kInputFreed);
}

bool can_watch_writes() { return checkpoint_tensor::kCanWatchWrites; }

void before_version_moves(const at::Tensor& tensor) {
  overloads::before_version_moves(*tensor.unsafeGetTensorImpl());
}

void after_sharing(const c10::Storage& storage) {
  const Lock lock;
  if (storage.device().is_cpu())
    Runtime::get(lock, c10::kCPU).limiter().notice(*storage.unsafeGetStorageImpl(), {});
}

void learn_storage_slices(const c10::Storage& whole, const c10::Storage& slice) {
  checkpoint_tensor::learn_storage_slices(whole, slice);
}

void note_gather(const std::vector<at::Tensor>& weights, const std::vector<at::Tensor>& shards) {
  checkpoint_tensor::CheckpointStorage::list_tensors_from_now_on();
  const Lock lock;
  Process::get(lock).writes.watch(storages_of(weights));
  Process::get(lock).writes.watch(storages_of(shards));
}

void suspend(const std::vector<at::Tensor>& weights, const std::vector<at::Tensor>& shards) {
  const Lock lock;
  for (Runtime* runtime : Runtime::all(lock)) {
    runtime->gradients().keep_waiting();  // They read the weights.
    runtime->suspension().suspend(storages_of(weights), storages_of(shards));
  }
}

void resume(const std::vector<at::Tensor>& weights, const std::vector<at::Tensor>& shards,
            bool may_be_the_same) {
  const Lock lock;
  for (Runtime* runtime : Runtime::all(lock))
    runtime->suspension().resume(storages_of(weights), storages_of(shards), may_be_the_same);
}

bool does_history_read(const std::vector<at::Tensor>& weights) {
  const Lock lock;
  return std::ranges::any_of(Runtime::all(lock), [&](Runtime* runtime) {
    return runtime->suspension().does_history_read(storages_of(weights));
  });
}

void keep_to_plain_peak(const std::vector<at::Tensor>& freed_weights) {
  const Lock lock;
  for (Runtime* runtime : Runtime::all(lock))
    runtime->suspension().free_what_fsdp_frees(storages_of(freed_weights));
}

void set_unchecked_operators(std::vector<std::string> patterns) {
  hooks::set_unchecked_operators(std::move(patterns));
}

void finish_input_checks() {
  const Lock lock;
  for (Runtime* runtime : Runtime::all(lock)) runtime->finish_input_checks(/*waits=*/true);
}

void wait_for_autograd_threads() { runtime::wait_for_autograd_threads(); }

void flush_logs() {
  std::vector<std::shared_ptr<logger::LogFile>> files;
  {
    const Lock lock;
    for (Runtime* runtime : Runtime::all(lock))
      std::ranges::copy(runtime->scopes().drain_logs(), std::back_inserter(files));
  }
  for (const auto& file : files) file->flush();
}

void set_evict_after_every_call(bool on) { overloads::set_evict_after_every_call(on); }

void set_tiles_everything(bool on) {
  const Lock lock;
  for (Runtime* runtime : Runtime::all(lock)) runtime->set_tiles_everything(on);
}

void set_ignores_timings(bool on) {
  const Lock lock;
  for (Runtime* runtime : Runtime::all(lock)) runtime->set_ignores_timings(on);
}

std::string describe_operator(const std::string& name) { return hooks::describe_operator(name); }

std::int64_t history_size() {
  const Lock lock;
  std::size_t size = 0;
  for (Runtime* runtime : Runtime::all(lock)) {
    size += runtime->engine().values().size() + runtime->engine().graph().operator_count();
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
