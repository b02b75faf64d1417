#pragma once

#include "checkpoint_tensor/checkpoint_tensor_impl.h"
#include "operators/operator_info.h"
#include "replay/stack.h"

namespace dtr::operators {

using checkpoint_tensor::CheckpointStorage;
using engine::Bytes;
using replay::Place;

// Of the values that a call is given. A boxed kernel consumes those on its stack.
enum class Lifetime : std::uint8_t { kEndsInKernel, kOutlastsKernel };

struct Argument {
  c10::MaybeOwned<at::Tensor> reference;
  Place place;
  int position;  // Among the call's tensors, wrapped numbers too.
  bool written;
  bool shape_only;
  bool write_prepared = false;
  bool watched = false;
  bool was_ours = false;  // Its storage was guarded until its write was prepared.
  bool was_lent = false;  // Its storage has turned plain while the kernel could read it.
  // The storage that the kernel may read. The tensor's own may be replaced by the call.
  CheckpointStorage* granted = nullptr;
  int input = -1;  // Its index among the engine's inputs.

  const at::Tensor& tensor() const { return *reference; }
  c10::TensorImpl& impl() const { return *tensor().unsafeGetTensorImpl(); }
  c10::StorageImpl* storage() const { return checkpoint_tensor::peek_storage(impl()); }
  CheckpointStorage* tracked() const { return CheckpointStorage::tracked(storage()); }
  // These two need the lock.
  bool is_recomputable() const { return tracked() != nullptr && !is_offloadable(); }
  bool is_offloadable() const { return CheckpointStorage::offloadable(storage()) != nullptr; }
  bool is_on(c10::Device device) const {
    return storage() != nullptr && storage()->device() == device;
  }
  bool is_overwritten() const { return written && granted != nullptr; }
  Bytes storage_bytes() const { return static_cast<Bytes>(storage()->nbytes()); }
};

// The tensors of one call, apart from wrapped numbers, which are values like any scalar.
class Arguments : public c10::SmallVector<Argument, 4> {
 public:
  Arguments(const OperatorInfo& info, std::span<const c10::IValue> values, Lifetime lifetime);
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;
  ~Arguments() { revoke(); }

  // Lets the kernel read the checkpoint storages; see Note [Access from outside the dispatcher].
  void grant();
  void revoke();
  // Until revoke, a kernel that takes a mutable pointer to a granted storage gets it for good.
  void watch_granted();

  // The positions of all tensors that were plain when the others were granted.
  void list_plain(std::vector<int>& positions) const;

  template <typename Predicate>
  bool any(Predicate predicate) const {
    return std::any_of(begin(), end(), predicate);
  }

 private:
  int positions_ = 0;
};

// Equal for calls of one operator on the same layouts, types and integers.
std::uint64_t signature_of(const OperatorInfo& info, const Arguments& tensors,
                           std::span<const c10::IValue> values);

// The same, where sizes and integers need agree only in their leading bit.
std::uint64_t family_of(const OperatorInfo& info, const Arguments& tensors,
                        std::span<const c10::IValue> values);

// Whether a tensor is dense, strided and nothing more, so that its layout says all about it.
bool is_ordinary(const c10::TensorImpl& impl);

}  // namespace dtr::operators
