#include "checkpoint_tensor/exposure.h"

#include <ATen/MapAllocator.h>

#include "checkpoint_tensor/checkpoint_tensor_impl.h"
#include "device/storage_set.h"

namespace dtr::checkpoint_tensor {
namespace {

std::atomic<c10::DeleterFnPtr> slice_deleter = nullptr;  // Its context is the whole storage.

device::StorageSet& noted_as_exposed() {
  static auto* const storages = new device::StorageSet;
  return *storages;
}

// Whether the memory is from PyTorch's allocator, or is a file that PyTorch has mapped privately.
bool belongs_to_pytorch(c10::StorageImpl* storage) {
  const c10::DataPtr* data = &storage->_mutable_data_ptr_no_checks();
  const bool is_slice = data->get_deleter() == slice_deleter;
  if (is_slice)
    data = &static_cast<c10::StorageImpl*>(data->get_context())->_mutable_data_ptr_no_checks();
  if (const auto* mapping = at::MapAllocator::fromDataPtr(*data)) {
    return (mapping->flags() & (at::ALLOCATOR_MAPPED_SHARED | at::ALLOCATOR_MAPPED_SHAREDMEM)) == 0;
  }
  // share_memory_() takes a storage's allocator away, and borrowing makes it unresizable.
  return !is_slice && storage->allocator() != nullptr &&
         (storage->resizable() || storage->allocator()->is_simple_data_ptr(*data));
}

}  // namespace

bool is_exposed(const at::TensorBase& tensor, bool is_held_in_place) {
  c10::StorageImpl* storage = peek_storage(*tensor.unsafeGetTensorImpl());
  if (const auto* ours = CheckpointStorage::from(storage); ours != nullptr && ours->exposed) {
    return true;
  }
  if (noted_as_exposed().contains(storage)) return true;
  if (storage->resizable() && storage->allocator() != nullptr) return false;
  if (!belongs_to_pytorch(storage)) return true;
  // numpy() makes a storage unresizable. While the array exists, it is one holder too many.
  return !is_held_in_place && holders(*storage) > (tensor.is_view() ? 2 : 1);
}

void note_exposed(c10::StorageImpl& storage) { noted_as_exposed().insert(storage); }

void learn_storage_slices(const c10::Storage& whole, const c10::Storage& slice) {
  const c10::DataPtr& data = slice.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  if (data.get_context() == whole.unsafeGetStorageImpl()) slice_deleter = data.get_deleter();
}

}  // namespace dtr::checkpoint_tensor
