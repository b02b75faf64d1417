#pragma once

#include <ATen/core/TensorBase.h>

#include "checkpoint_tensor/checkpoint_storage.h"

namespace dtr::checkpoint_tensor {

// An ordinary strided tensor, with true sizes, type and device, whose storage may be evicted.
//
// Note [Access from outside the dispatcher]
// numpy(), data_ptr(), torch.save, compiled kernels and threads without a budget reach the data
// without calling an operator that we see. Each asks has_storage() or storage() first. We cannot
// know for how long the pointer will be used, or whether for writing, so the storage is recomputed
// and leaves the engine for good. Whatever was computed from it recomputes the old contents.
class GuardedTensorImpl : public c10::TensorImpl {
 public:
  static bool is(const TensorImpl& impl);

  bool has_storage() const override;
  const c10::Storage& storage() const override;

  // These keep autograd's saved tensors, and those from detach(), evictable.
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool allow_metadata_change) const override;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool allow_metadata_change) const override;

  void shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& source) override;
  void release_resources() override;

  // Lays the tensor over this storage, as one of its `tensors`. REQUIRES: the lock is held, and the
  // caller holds the storage that it has now.
  virtual void attach(CheckpointStorage& storage) = 0;
  // Whether it is one of them. One that set_data has laid over the storage is not.
  virtual bool is_attached_to(const CheckpointStorage& storage) const = 0;

 protected:
  using TensorImpl::TensorImpl;

 private:
  void expose() const;
  virtual void stop_counting() = 0;
};

// One that we have made.
//
// Note [Resisting accumulation]
// Autograd adds to a dense gradient in place, after a look at its storage that would expose it, and
// so compute all of one that was born evicted. Such a gradient therefore denies being dense, but
// only while it travels between autograd's nodes. Kernels choose their code by the same flag, so it
// is true for each kernel, and for good once the storage turns plain or the backward pass ends.
class CheckpointTensorImpl final : public GuardedTensorImpl {
 public:
  // A tensor laid out like `like` over `storage`, with no autograd history.
  static c10::intrusive_ptr<TensorImpl> make(const TensorImpl& like, c10::Storage storage,
                                             c10::VariableVersion version,
                                             bool allow_metadata_change = true);

  CheckpointTensorImpl(c10::Storage storage, const TensorImpl& like);
  ~CheckpointTensorImpl() override;

  void attach(CheckpointStorage& storage) override;
  bool is_attached_to(const CheckpointStorage& storage) const override {
    return counted_ == &storage;
  }

  void set_density_hidden(bool hidden) {
    if (is_contiguous_) is_non_overlapping_and_dense_ = !hidden;
  }

 private:
  const char* tensorimpl_type_name() const override { return "CheckpointTensorImpl"; }
  void stop_counting() override;

  // The storage whose `tensors` includes this one. storage_ may have been replaced since.
  const c10::StorageImpl* counted_;
};

// One that PyTorch has made, such as a weight. Autograd, optimizers and DDP all know it by its
// address, so it changes its class where it is. That is why this class may have no fields.
class ConvertedTensorImpl final : public GuardedTensorImpl {
 public:
  // REQUIRES: `impl` is guarded already, or of the class TensorImpl itself.
  static GuardedTensorImpl& convert(TensorImpl& impl);
  ~ConvertedTensorImpl() override;

  void attach(CheckpointStorage& storage) override;
  bool is_attached_to(const CheckpointStorage& storage) const override;

 private:
  ConvertedTensorImpl();
  void stop_counting() override;
};

inline bool GuardedTensorImpl::is(const TensorImpl& impl) {
  return &typeid(impl) == &typeid(CheckpointTensorImpl) ||
         &typeid(impl) == &typeid(ConvertedTensorImpl);
}

// See Note [Resisting accumulation].
inline void stop_resisting_accumulation(CheckpointStorage& storage) {
  storage.stop_resisting_accumulation([](c10::TensorImpl& tensor) {
    static_cast<CheckpointTensorImpl&>(tensor).set_density_hidden(false);
  });
}

// The tensor's storage, without the effects of asking for it. Null if it has none.
inline c10::StorageImpl* peek_storage(const c10::TensorImpl& impl) {
  return impl.unsafe_storage().unsafeGetStorageImpl();
}
inline c10::StorageImpl* peek_storage(const at::TensorBase& tensor) {
  return peek_storage(*tensor.unsafeGetTensorImpl());
}

}  // namespace dtr::checkpoint_tensor
