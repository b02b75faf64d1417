// Note [Exposed memory]
// Some memory can be written with no sign to us: by another process, through a NumPy array, or by
// another library.
//
//     x = torch.from_numpy(array)
//     y = x @ w        # Evicted.
//     array[3] = 0     # A replay of y would now give other values.
//
// So a recipe never reads such memory in place. It gets a copy of what its kernel read, if that is
// smaller than the results; otherwise the results stay resident.
//
// Loaders leave weights in a privately mapped file, which another process could rewrite too. But
// copies would double the weights, and such a file hardly ever changes. So a recipe does read those
// in place, and a replay first checks the file's time of modification.
#pragma once

#include <ATen/core/TensorBase.h>

#include "device/storage_map.h"

namespace dtr::checkpoint_tensor {

// The plain storages, of all devices, that others can reach.
struct Exposures {
  // One that `is_held_in_place` was not exposed when it was first held, and its further holders are
  // autograd's. One that `may_be_a_weight` is an operand of a matrix product or the like.
  bool is_exposed(const at::TensorBase& tensor, bool is_held_in_place, bool may_be_a_weight) const;

  // By a way out that leaves no trace on the storage, such as DLPack, or a write that was found
  // out.
  device::StorageSet exposed;
  // Code that we know nothing of has their raw addresses, so the bytes must stay where they are.
  device::StorageSet addressed;
};

// Whether the tensor is a leaf that needs a gradient, or a view of one.
inline bool is_trained_leaf(const at::TensorBase& tensor) {
  return tensor.requires_grad() && (tensor.is_view() ? tensor._base() : tensor).is_leaf();
}
// Whether a view has been given other data. It then still shares its base's version.
bool has_left_its_base(const at::TensorBase& tensor);

// Of a file, as loaders leave weights.
bool is_in_private_mapping(c10::StorageImpl& storage);

// Shows what a slice of a storage looks like, which only Python can make. Loaded weights are slices
// of a mapped file.
void learn_storage_slices(const c10::Storage& whole, const c10::Storage& slice);
// The storage that this one is a slice of, or else itself.
c10::StorageImpl& whole_storage_of(c10::StorageImpl& storage);

struct FileStamp {
  std::uint64_t inode;
  std::int64_t modified;
};

// Empty unless the storage lies in a file that PyTorch has mapped, and that is still there.
std::optional<FileStamp> stamp_of_mapped_file(c10::StorageImpl& storage);
bool has_been_rewritten(c10::StorageImpl& storage, const FileStamp& then);

}  // namespace dtr::checkpoint_tensor
