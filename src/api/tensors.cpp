// Manual control of single tensors.
#include <c10/util/ScopeExit.h>
#include <dtr/dtr.h>

#include "api/internal.h"
#include "checkpoint_tensor/checkpoint_tensor_impl.h"
#include "locking/lock.h"
#include "runtime/runtime.h"
#include "runtime/scope/interception.h"

namespace dtr {
namespace {

using checkpoint_tensor::CheckpointStorage;
using locking::Lock;
using runtime::Runtime;
using runtime::Scope;

CheckpointStorage* storage_of(const at::Tensor& tensor) {
  return CheckpointStorage::from(checkpoint_tensor::peek_storage(tensor));
}

}  // namespace

at::Tensor checkpoint(const at::Tensor& tensor) {
  if (is_checkpoint(tensor)) return tensor;
  const c10::Device device = internal::resolve_device(tensor.device());
  internal::prepare_device(device);
  // A scope of its own lets it work outside a budget too, and however small the tensor is.
  const auto scope = std::make_shared<Scope>(
      Scope{.device = device, .opener = {.task = internal::current_task()}, .manual = true});
  std::optional<engine::Bytes> min_bytes = 0;
  {
    const Lock lock;
    Runtime& runtime = Runtime::get(lock, device);
    if (runtime.scopes().any_open()) scope->settings = runtime.scopes().settings();
    std::swap(min_bytes, scope->settings.min_bytes);
    runtime.open(scope, std::nullopt);
  }
  const auto close = c10::make_scope_exit([&] {
    const Lock lock;
    scope->settings.min_bytes = min_bytes;
    Runtime::get(lock, device).close(*scope);
  });
  runtime::start_intercepting();
  return tensor.clone();
}

at::Tensor decheckpoint(const at::Tensor& tensor) {
  if (!is_checkpoint(tensor)) return tensor;
  pin(tensor);
  return tensor.alias();
}

bool is_checkpoint(const at::Tensor& tensor) {
  const CheckpointStorage* storage = storage_of(tensor);
  return storage != nullptr && (storage->value != nullptr || storage->kept_by_user) &&
         checkpoint_tensor::GuardedTensorImpl::is(*tensor.unsafeGetTensorImpl());
}

bool is_evicted(const at::Tensor& tensor) {
  const Lock lock;
  const CheckpointStorage* storage = storage_of(tensor);
  return storage != nullptr && storage->value != nullptr && !storage->value.load()->is_resident();
}

void pin(const at::Tensor& tensor) {
  const Lock lock;
  CheckpointStorage* storage = storage_of(tensor);
  if (CheckpointStorage::guarded(storage) == nullptr) return;
  runtime::TrackedStorages::of(lock, *storage).keep(*storage, runtime::Verdict::kPinned);
  storage->kept_by_user = true;
  storage->becomes_offloadable = CheckpointStorage::Offloadable::kNever;
}

bool evict(const at::Tensor& tensor) {
  const Lock lock;
  CheckpointStorage* storage = storage_of(tensor);
  return storage != nullptr && runtime::TrackedStorages::of(lock, *storage).evict(*storage);
}

std::int64_t evict_all() {
  const Lock lock;
  std::int64_t count = 0;
  for (Runtime* runtime : Runtime::all(lock)) count += runtime->storages().evict_all();
  return count;
}

}  // namespace dtr
