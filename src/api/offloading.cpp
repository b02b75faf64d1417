#include "api/offloading.h"

#include <algorithm>

#include <dtr/dtr.h>
#include "checkpoint_tensor/checkpoint_tensor_impl.h"
#include "checkpoint_tensor/exposure.h"
#include "checkpoint_tensor/kernel_scope.h"
#include "locking/lock.h"
#include "runtime/offloading/mapped_files.h"
#include "runtime/runtime.h"
#include "runtime/scope/autograd_clock.h"

namespace dtr {

using checkpoint_tensor::CheckpointStorage;
using checkpoint_tensor::peek_storage;

void offload(const std::vector<at::Tensor>& tensors) {
  for (const at::Tensor& tensor : tensors) {
    const locking::Lock lock;
    if (auto* storage = peek_storage(tensor))
      runtime::Process::get(lock).exposures.addressed.erase(storage);
  }
  internal::keep_offloading(tensors);
}

void internal::keep_offloading(const std::vector<at::Tensor>& tensors) {
  std::vector<c10::TensorImpl*> impls;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined()) impls.push_back(tensor.unsafeGetTensorImpl());
  }
  const locking::Lock lock;
  runtime::Process::get(lock).allowed.add(impls);
  for (runtime::Runtime* runtime : runtime::Runtime::all(lock))
    runtime->offloadables().convert_allowed(impls);
}

bool internal::is_offloading() {
  if (!checkpoint_tensor::is_intercepting()) return false;
  const locking::Lock lock;
  const auto runtimes = runtime::Runtime::all(lock);
  return std::ranges::any_of(runtimes,
                             [](runtime::Runtime* one) { return one->engine().link().is_open(); });
}

bool internal::offloads_models() {
  if (!checkpoint_tensor::is_intercepting()) return false;
  const locking::Lock lock;
  return std::ranges::any_of(runtime::Runtime::all(lock), [](runtime::Runtime* one) {
    return one->scopes().any_open() && one->scopes().settings().offloading.covers_models;
  });
}

bool internal::is_offloadable(const at::Tensor& tensor) {
  const locking::Lock lock;
  return CheckpointStorage::offloadable(peek_storage(tensor)) != nullptr;
}

bool internal::disallow_offloading(const at::Tensor& tensor) {
  const locking::Lock lock;
  return runtime::Process::get(lock).allowed.remove(*tensor.unsafeGetTensorImpl());
}

void internal::end_loans() {
  if (!checkpoint_tensor::is_intercepting() || runtime::is_in_backward()) return;
  const locking::Lock lock;
  for (runtime::Runtime* runtime : runtime::Runtime::all(lock)) {
    if (runtime->offloadables().may_have_plain_ones())
      runtime->offloadables().convert_all_allowed();
  }
}

void internal::expect_offloadable_state(bool expects) {
  const locking::Lock lock;
  for (runtime::Runtime* runtime : runtime::Runtime::all(lock)) {
    runtime->expect_offloadable_state(expects);
  }
}

void internal::copy_out_of_file(const c10::Storage& storage) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  if (!checkpoint_tensor::is_in_private_mapping(impl)) return;
  runtime::detach_from_file(impl._mutable_data_ptr_no_checks().get(),
                            static_cast<engine::Bytes>(impl.nbytes()));
}

std::optional<c10::Storage> internal::view_on_host(const at::Tensor& tensor) {
  const locking::Lock lock;
  CheckpointStorage* storage = CheckpointStorage::offloadable(peek_storage(tensor));
  if (storage == nullptr) return std::nullopt;
  c10::DataPtr bytes =
      runtime::Runtime::get(lock, storage->device()).loans().view_on_host(*storage);
  if (!bytes) return std::nullopt;
  return c10::Storage(c10::Storage::use_byte_size_t(), storage->nbytes(), std::move(bytes));
}

at::Tensor internal::lay_over_host_storage(const c10::Storage& storage, const at::Tensor& like) {
  auto impl = c10::make_intrusive<c10::TensorImpl>(c10::Storage(storage), c10::DispatchKey::CPU,
                                                   like.dtype());
  impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  impl->_set_conj(like.is_conj());
  impl->_set_neg(like.is_neg());
  return at::Tensor(std::move(impl));
}

}  // namespace dtr
