#include "checkpoint_tensor/checkpoint_storage.h"

#include "checkpoint_tensor/runtime.h"

namespace dtr::checkpoint_tensor {

CheckpointStorage::CheckpointStorage(c10::StorageImpl& source, Runtime& runtime)
    : StorageImpl(use_byte_size_t(), source.sym_nbytes(),
                  std::move(source._mutable_data_ptr_no_checks()), source.allocator(),
                  source.resizable()),
      runtime(runtime) {}

// The value's slot has a weak reference, so this runs, not the destructor, when the last user goes.
void CheckpointStorage::release_resources() {
  if (value != nullptr) runtime.on_storage_released(*this);
  StorageImpl::release_resources();
}

}  // namespace dtr::checkpoint_tensor
