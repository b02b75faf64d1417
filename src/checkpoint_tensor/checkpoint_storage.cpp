#include "checkpoint_tensor/checkpoint_storage.h"

namespace dtr::checkpoint_tensor {

CheckpointStorage::CheckpointStorage(c10::StorageImpl& source, StorageOwner& owner)
    : StorageImpl(use_byte_size_t(), source.sym_nbytes(),
                  std::move(source._mutable_data_ptr_no_checks()), source.allocator(),
                  source.resizable()),
      owner(owner) {}

// The value's slot has a weak reference, so this runs, not the destructor, when the last user goes.
void CheckpointStorage::release_resources() {
  if (value != nullptr) owner.on_released(*this);
  StorageImpl::release_resources();
}

}  // namespace dtr::checkpoint_tensor
