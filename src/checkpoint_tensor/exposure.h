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
#pragma once

#include <ATen/core/TensorBase.h>

namespace dtr::checkpoint_tensor {

// All but the last need the lock. A storage that is held in place was not exposed then, which
// explains the further holders that autograd has given it since.
bool is_exposed(const at::TensorBase& tensor, bool is_held_in_place);

// For a way out that leaves no trace on the storage, such as DLPack, or a write that was found out.
void note_exposed(c10::StorageImpl& storage);

// Shows what a slice of a storage looks like, which only Python can make. Loaded weights are slices
// of a mapped file.
void learn_storage_slices(const c10::Storage& whole, const c10::Storage& slice);

}  // namespace dtr::checkpoint_tensor
