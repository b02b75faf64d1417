// Manual control of single tensors.
#include <c10/util/ScopeExit.h>
#include <dtr/dtr.h>

#include "api/internal.h"
#include "checkpoint_tensor/checkpoint_tensor_impl.h"
#include "checkpoint_tensor/interception.h"
#include "checkpoint_tensor/lock.h"
#include "checkpoint_tensor/runtime.h"
#include "overloads/registration.h"

namespace dtr {
namespace {

using checkpoint_tensor::CheckpointStorage;
using checkpoint_tensor::Lock;
using checkpoint_tensor::Runtime;
using checkpoint_tensor::Scope;

CheckpointStorage* storage_of(const at::Tensor& tensor) {
  return CheckpointStorage::from(checkpoint_tensor::peek_storage(*tensor.unsafeGetTensorImpl()));
}

}  // namespace

at::Tensor checkpoint(const at::Tensor& tensor) {
  if (is_checkpoint(tensor)) return tensor;
  const Lock lock;
  Runtime& runtime = Runtime::get(internal::resolve_device(tensor.device()));
  overloads::register_overloads(/*thorough=*/!runtime.is_active());
  // A scope of its own lets it work outside a budget too, and however small the tensor is.
  const auto scope =
      std::make_shared<Scope>(Scope{.device = runtime.device().id(), .manual = true});
  if (runtime.scopes().any_open()) scope->settings = runtime.settings();
  const engine::Bytes min_bytes = std::exchange(scope->settings.min_bytes, 0);
  runtime.open(scope, std::nullopt);
  const auto close = c10::make_scope_exit([&] {
    scope->settings.min_bytes = min_bytes;
    runtime.close(*scope);
  });
  checkpoint_tensor::start_intercepting();
  return tensor.clone();
}

at::Tensor decheckpoint(const at::Tensor& tensor) {
  if (!is_checkpoint(tensor)) return tensor;
  pin(tensor);
  return tensor.alias();
}

bool is_checkpoint(const at::Tensor& tensor) {
  const CheckpointStorage* storage = storage_of(tensor);
  return storage != nullptr && (storage->value != nullptr || storage->pinned_by_user) &&
         checkpoint_tensor::CheckpointTensorImpl::is(*tensor.unsafeGetTensorImpl());
}

bool is_evicted(const at::Tensor& tensor) {
  const Lock lock;
  const CheckpointStorage* storage = storage_of(tensor);
  return storage != nullptr && storage->value != nullptr && !storage->value.load()->resident;
}

void pin(const at::Tensor& tensor) {
  const Lock lock;
  CheckpointStorage* storage = storage_of(tensor);
  if (storage == nullptr || storage->value == nullptr) return;
  storage->runtime.keep(*storage);
  storage->pinned_by_user = true;
}

bool evict(const at::Tensor& tensor) {
  const Lock lock;
  CheckpointStorage* storage = storage_of(tensor);
  return storage != nullptr && storage->runtime.evict(*storage);
}

std::int64_t evict_all() {
  const Lock lock;
  std::int64_t count = 0;
  for (Runtime* runtime : Runtime::all()) count += runtime->evict_all();
  return count;
}

}  // namespace dtr
