#include "overloads/results.h"

#include "overloads/gradients.h"
#include "runtime/autograd_clock.h"

namespace dtr::overloads {
namespace {

using checkpoint_tensor::holders;
using checkpoint_tensor::peek_storage;

// Whether nothing else can reach the result or its memory, so that both can be replaced by ours.
bool is_adoptable(const c10::TensorImpl& impl) {
  c10::StorageImpl& storage = *peek_storage(impl);
  return is_ordinary(impl) && !impl.requires_grad() && !impl.is_wrapped_number() &&
         &typeid(storage) == &typeid(c10::StorageImpl) && storage.resizable() &&
         holders(impl) == 1 && holders(storage) == 1 &&
         (storage.device().is_meta() ||
          (storage.allocator() != nullptr &&
           storage.allocator()->is_simple_data_ptr(storage._mutable_data_ptr_no_checks())));
}

}  // namespace

NewResults find_new_results(const Call& call, const Circumstances& circumstances,
                            std::span<const c10::IValue> results, ResultTraits traits) {
  NewResults found;
  if (!call.info.returns_new_tensors) return found;
  const Bytes min_bytes = std::max<Bytes>(circumstances.runtime.limiter().min_bytes(), 1);
  int index = -1;
  replay::for_each_tensor(results, [&](const at::Tensor& result, Place place) {
    ++index;
    c10::TensorImpl& impl = *result.unsafeGetTensorImpl();
    c10::StorageImpl* storage = peek_storage(impl);
    if (storage == nullptr || storage->device() != circumstances.device ||
        impl.has_symbolic_sizes_strides()) {
      return;
    }
    // Some operators return an argument's storage without saying so.
    if (holders(*storage) > 1 || holders(impl) > 1) {
      if (call.tensors.any([&](const Argument& a) { return a.storage() == storage; })) return;
    }
    if (!traits.are_born_evicted) circumstances.runtime.limiter().notice(*storage, call.info.name);
    const auto bytes = static_cast<Bytes>(storage->nbytes());
    found.bytes += bytes;
    if (traits.are_from_gradients) mark_as_from_gradients(*storage, circumstances);
    if (bytes >= min_bytes && traits.adopts && is_adoptable(impl)) {
      found.adoptable.push_back({&impl, place, index});
      found.adoptable_bytes += bytes;
    } else {
      found.others.push_back({&impl, place, index});
    }
  });
  return found;
}

c10::intrusive_ptr<CheckpointStorage> adopt(const NewResult& result, std::span<c10::IValue> results,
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
    runtime::call_if_backward_succeeds([weak = checkpoint_tensor::Slot::Weak(storage)] {
      if (const auto gradient = weak.lock()) gradient->stop_resisting_accumulation();
    });
  }
  replay::put_tensor(results, result.place,
                     at::Tensor(checkpoint_tensor::CheckpointTensorImpl::make(
                         impl, c10::Storage(storage), impl.version_counter())));
  return storage;
}

}  // namespace dtr::overloads
