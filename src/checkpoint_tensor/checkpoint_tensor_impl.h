#pragma once

#include <c10/core/TensorImpl.h>

#include "checkpoint_tensor/checkpoint_storage.h"

namespace dtr::checkpoint_tensor {

// An ordinary strided tensor, with true sizes, type and device, whose storage may be evicted.
//
// Note [Access from outside the dispatcher]
// numpy(), data_ptr(), torch.save, compiled kernels and threads without a budget reach the data
// without calling an operator that we see. Each asks has_storage() or storage() first. We cannot
// know for how long the pointer will be used, or whether for writing, so the storage is recomputed
// and leaves the engine for good. Whatever was computed from it recomputes the old contents.
class CheckpointTensorImpl final : public c10::TensorImpl {
 public:
  // A tensor laid out like `like` over `storage`, with no autograd history.
  static c10::intrusive_ptr<TensorImpl> make(const TensorImpl& like, c10::Storage storage,
                                             c10::VariableVersion version,
                                             bool allow_metadata_change = true);

  CheckpointTensorImpl(c10::Storage storage, const TensorImpl& like);
  ~CheckpointTensorImpl() override;

  static bool is(const TensorImpl& impl) { return &typeid(impl) == &typeid(CheckpointTensorImpl); }

  bool has_storage() const override;
  const c10::Storage& storage() const override;

  // These keep autograd's saved tensors, and those from detach(), evictable.
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool allow_metadata_change) const override;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool allow_metadata_change) const override;
  void shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& source) override;

  void release_resources() override;

 private:
  const char* tensorimpl_type_name() const override { return "CheckpointTensorImpl"; }
  void expose() const;
  void stop_counting();

  // The storage whose `tensors` includes this one. storage_ may have been replaced since.
  const c10::StorageImpl* counted_;
};

// The tensor's storage, without the effects of asking for it. Null if it has none.
inline c10::StorageImpl* peek_storage(const c10::TensorImpl& impl) {
  return impl.unsafe_storage().unsafeGetStorageImpl();
}

}  // namespace dtr::checkpoint_tensor
