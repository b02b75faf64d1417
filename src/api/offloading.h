// What the Python package needs for offloading. See Note [Offloadable constants].
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include <dtr/export.h>

namespace dtr::internal {

// As offload(), but the program may still be using addresses that it has taken.
DTR_API void keep_offloading(const std::vector<at::Tensor>& tensors);
// Whether a budget that holds for this thread has somewhere to offload to.
DTR_API bool is_offloading();
// Whether it has the option offload_model too.
DTR_API bool offloads_models();
DTR_API bool is_offloadable(const at::Tensor& tensor);
// Undoes offload() for the tensor, and returns whether there was anything to undo.
DTR_API bool disallow_offloading(const at::Tensor& tensor);
// To be called where PyTorch and the libraries that we know are done with the addresses they took.
DTR_API void end_loans();
// Whether the optimizer that is about to run may have its state offloaded.
DTR_API void expect_offloadable_state(bool expects);
// Gives a storage that lies in a mapped file memory of its own.
DTR_API void copy_out_of_file(const c10::Storage& storage);
// The tensor's whole storage on the host, to be read only. Empty if it is to be read where it is.
DTR_API std::optional<c10::Storage> view_on_host(const at::Tensor& tensor);
// Unlike set_(), it is no operator, so no budget counts the storage.
DTR_API at::Tensor lay_over_host_storage(const c10::Storage& storage, const at::Tensor& like);

}  // namespace dtr::internal
