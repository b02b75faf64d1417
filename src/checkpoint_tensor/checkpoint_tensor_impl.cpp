#include "checkpoint_tensor/checkpoint_tensor_impl.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <algorithm>
#include <cstring>

#include "checkpoint_tensor/kernel_scope.h"

namespace dtr::checkpoint_tensor {

c10::intrusive_ptr<c10::TensorImpl> CheckpointTensorImpl::make(const TensorImpl& like,
                                                               c10::Storage storage,
                                                               c10::VariableVersion version,
                                                               bool allow_metadata_change) {
  auto impl = c10::make_intrusive<CheckpointTensorImpl>(std::move(storage), like);
  // The copy would replace the storage with that of `like`, and omit an inference tensor's version.
  storage = std::move(impl->storage_);
  copy_tensor_metadata(&like, impl.get(), c10::VariableVersion(c10::VariableVersion::DISABLED),
                       allow_metadata_change);
  impl->version_counter_ = std::move(version);
  impl->storage_ = std::move(storage);
  const auto* ours = CheckpointStorage::from(impl->storage_.unsafeGetStorageImpl());
  impl->set_density_hidden(ours != nullptr && ours->resists_accumulation());
  return impl;
}

// The dispatch keys are left empty here, as `make` copies them with the metadata. If TensorImpl's
// constructor saw autograd's keys, it would allocate a version counter that `make` then replaces.
CheckpointTensorImpl::CheckpointTensorImpl(c10::Storage storage, const TensorImpl& like)
    : GuardedTensorImpl(VIEW, std::move(storage), c10::DispatchKeySet(), like.dtype()),
      counted_(storage_.unsafeGetStorageImpl()) {
  if (auto* ours = CheckpointStorage::from(storage_.unsafeGetStorageImpl()))
    ours->add_tensor(*this);
}

CheckpointTensorImpl::~CheckpointTensorImpl() { stop_counting(); }

void CheckpointTensorImpl::stop_counting() {
  if (std::exchange(counted_, nullptr) != storage_.unsafeGetStorageImpl()) return;
  if (auto* ours = CheckpointStorage::from(storage_.unsafeGetStorageImpl()))
    ours->remove_tensor(*this);
}

void CheckpointTensorImpl::attach(CheckpointStorage& storage) {
  if (counted_ == &storage && peek_storage(*this) == &storage) return;
  stop_counting();
  storage_ = c10::Storage(reference_to<c10::StorageImpl>(storage));
  counted_ = &storage;
  ++storage.tensors;
}

bool GuardedTensorImpl::has_storage() const {
  expose();
  return TensorImpl::has_storage();
}

const c10::Storage& GuardedTensorImpl::storage() const {
  expose();
  return TensorImpl::storage();
}

// See Note [Access from outside the dispatcher].
void GuardedTensorImpl::expose() const {
  auto* ours = CheckpointStorage::guarded(storage_.unsafeGetStorageImpl());
  if (ours == nullptr || ((ours->kernels > 0 || ours->value == nullptr) && KernelScope::active()))
    return;
  ours->owner.on_exposed(locking::Lock(), *ours);
}

c10::intrusive_ptr<c10::TensorImpl> GuardedTensorImpl::shallow_copy_and_detach(
    const c10::VariableVersion& version, bool allow_metadata_change) const {
  return shallow_copy_and_detach(c10::VariableVersion(version), allow_metadata_change);
}

c10::intrusive_ptr<c10::TensorImpl> GuardedTensorImpl::shallow_copy_and_detach(
    c10::VariableVersion&& version, bool allow_metadata_change) const {
  // Subclasses and modes want to see a detach operator, which comes back here without them.
  const bool for_python =
      (is_python_dispatch() || c10::impl::TorchDispatchModeTLS::stack_len() > 0) &&
      !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::Python);
  if (for_python || CheckpointStorage::guarded(peek_storage(*this)) == nullptr) {
    auto copy = TensorImpl::shallow_copy_and_detach(std::move(version), allow_metadata_change);
    // Whichever way it was made, a plain tensor must not share an evictable storage.
    if (!is(*copy) && peek_storage(*copy) == peek_storage(*this)) {
      expose();
      // It has copied what we told autograd; see Note [Resisting accumulation].
      if (is_non_overlapping_and_dense() != copy->is_non_overlapping_and_dense()) {
        copy->set_sizes_and_strides(sizes(), strides());
      }
    }
    return copy;
  }
  // As PyTorch has it: outside inference mode, the copy of an inference tensor can be written.
  if (!key_set_.has(c10::DispatchKey::ADInplaceOrView)) {
    version = c10::InferenceMode::is_enabled()
                  ? c10::VariableVersion(c10::VariableVersion::DISABLED)
                  : c10::VariableVersion(0);
  }
  return CheckpointTensorImpl::make(*this, storage_, std::move(version), allow_metadata_change);
}

void GuardedTensorImpl::shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& source) {
  if (peek_storage(*source) != peek_storage(*this)) stop_counting();
  TensorImpl::shallow_copy_from(source);
}

void GuardedTensorImpl::release_resources() {
  stop_counting();
  TensorImpl::release_resources();
}

static_assert(sizeof(ConvertedTensorImpl) == sizeof(c10::TensorImpl));

ConvertedTensorImpl::ConvertedTensorImpl()
    : GuardedTensorImpl(c10::DispatchKeySet(), caffe2::TypeMeta(), std::nullopt) {}

// An object begins with the address of its class's virtual functions, so that is all it takes.
GuardedTensorImpl& ConvertedTensorImpl::convert(TensorImpl& impl) {
  if (!is(impl)) {
    DTR_REQUIRE(&typeid(impl) == &typeid(TensorImpl));
    static const auto* const example = new ConvertedTensorImpl;
    std::memcpy(static_cast<void*>(&impl), static_cast<const void*>(example), sizeof(void*));
  }
  return *std::launder(static_cast<GuardedTensorImpl*>(&impl));
}

void ConvertedTensorImpl::attach(CheckpointStorage& storage) {
  if (peek_storage(*this) != &storage) {
    stop_counting();
    storage_ = c10::Storage(reference_to<c10::StorageImpl>(storage));
  }
  if (is_attached_to(storage)) return;
  storage.converted.push_back(this);
  ++storage.tensors;
}

bool ConvertedTensorImpl::is_attached_to(const CheckpointStorage& storage) const {
  return std::ranges::count(storage.converted, this) > 0;
}

ConvertedTensorImpl::~ConvertedTensorImpl() { stop_counting(); }

void ConvertedTensorImpl::stop_counting() {
  CheckpointStorage* storage = CheckpointStorage::from(peek_storage(*this));
  if (storage == nullptr) return;
  const locking::Lock lock;
  if (std::erase(storage->converted, this) > 0) --storage->tensors;
}

}  // namespace dtr::checkpoint_tensor
