#include "runtime/history/new_results.h"

#include "runtime/scope/autograd_clock.h"

namespace dtr::runtime {

using checkpoint_tensor::CheckpointTensorImpl;
using checkpoint_tensor::holders;
using checkpoint_tensor::peek_storage;
using operators::is_ordinary;

bool can_be_tracked(const c10::TensorImpl& result) {
  c10::StorageImpl& storage = *peek_storage(result);
  return is_ordinary(result) && !result.requires_grad() && !result.is_wrapped_number() &&
         &typeid(storage) == &typeid(c10::StorageImpl) && storage.resizable() &&
         holders(result) == 1 && holders(storage) == 1 &&
         (storage.device().is_meta() ||
          (storage.allocator() != nullptr &&
           storage.allocator()->is_simple_data_ptr(storage._mutable_data_ptr_no_checks())));
}

c10::intrusive_ptr<CheckpointStorage> make_checkpoint_tensor(const NewResult& result,
                                                             std::span<c10::IValue> results,
                                                             checkpoint_tensor::StorageOwner& owner,
                                                             bool resists_accumulation) {
  c10::TensorImpl& impl = *result.impl;
  // A kernel that is written in Python returns tensors with Python objects.
  if (checkpoint_tensor::has_python_object(impl) ||
      checkpoint_tensor::has_python_object(*peek_storage(impl))) {
    checkpoint_tensor::drop_later(checkpoint_tensor::reference_to(impl));
  }
  auto storage = c10::make_intrusive<CheckpointStorage>(*peek_storage(impl), owner);
  if (resists_accumulation) {
    storage->resist_accumulation();
    call_if_backward_succeeds([weak = Slot::Weak(storage)] {
      if (const auto gradient = weak.lock()) stop_resisting_accumulation(*gradient);
    });
  }
  replay::put_tensor(
      results, result.place,
      at::Tensor(CheckpointTensorImpl::make(impl, c10::Storage(storage), impl.version_counter())));
  return storage;
}

std::optional<at::Tensor> wrap_alias(const at::Tensor& result) {
  const c10::TensorImpl& impl = *result.unsafeGetTensorImpl();
  CheckpointStorage* storage = CheckpointStorage::guarded(peek_storage(impl));
  if (storage == nullptr || checkpoint_tensor::GuardedTensorImpl::is(impl) || !is_ordinary(impl))
    return std::nullopt;
  if (impl.autograd_meta() != nullptr) {  // We could not carry it over.
    const locking::Lock lock;
    TrackedStorages::of(lock, *storage).keep(*storage);
    return std::nullopt;
  }
  return at::Tensor(
      CheckpointTensorImpl::make(impl, impl.unsafe_storage(), impl.version_counter()));
}

void wrap_aliases(std::span<c10::IValue> results) {
  replay::for_each_tensor(results, [&](const at::Tensor& result, replay::Place place) {
    if (auto ours = wrap_alias(result)) replay::put_tensor(results, place, std::move(*ours));
  });
}

}  // namespace dtr::runtime
