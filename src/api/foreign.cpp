#include "api/foreign.h"

#include "checkpoint_tensor/checkpoint_tensor_impl.h"
#include "checkpoint_tensor/kernel_scope.h"
#include "device/raw_tensor.h"
#include "hooks/special_kernels.h"
#include "locking/lock.h"
#include "operators/arguments.h"
#include "overloads/foreign.h"
#include "runtime/runtime.h"

namespace dtr::internal {
namespace {

using checkpoint_tensor::CheckpointStorage;
using checkpoint_tensor::peek_storage;

class BodyLaunch final : public overloads::ForeignLaunch {
 public:
  using Body = ForeignKernel::Body;

  BodyLaunch(std::shared_ptr<const operators::OperatorInfo> info, Body body)
      : ForeignLaunch(std::move(info)), body_(std::make_unique<Body>(std::move(body))) {}

  // Dropping the body takes the GIL.
  ~BodyLaunch() override {
    if (!locking::is_locked()) return;
    locking::drop_later(body_.release(), [](void* body) { delete static_cast<Body*>(body); });
  }

  std::vector<at::Tensor> run(ForeignKernel::Tensors reads,
                              ForeignKernel::Tensors writes) const override {
    return (*body_)(reads, writes);
  }

 private:
  std::unique_ptr<Body> body_;
};

c10::StorageImpl& dense_storage_of(const at::Tensor& tensor) {
  c10::StorageImpl* storage = peek_storage(tensor);
  TORCH_CHECK(storage != nullptr, "torch_dtr: a kernel's argument has no storage");
  return *storage;
}

at::Tensor lay_over(c10::Storage storage, const at::Tensor& like, c10::IntArrayRef sizes,
                    c10::IntArrayRef strides, std::int64_t offset) {
  auto impl = c10::make_intrusive<c10::TensorImpl>(c10::TensorImpl::VIEW, std::move(storage),
                                                   like.key_set(), like.dtype());
  impl->set_sizes_and_strides(sizes, strides, offset);
  return at::Tensor(std::move(impl));
}

}  // namespace

bool is_intercepting() {
  return checkpoint_tensor::is_intercepting() && runtime::Runtime::is_interception_needed();
}

ForeignKernel::ForeignKernel(const operators::ForeignTraits& traits)
    : info_(overloads::describe_foreign_kernel(traits)) {}

std::vector<at::Tensor> ForeignKernel::launch(Body body, Tensors reads, Tensors writes) const {
  return overloads::run_foreign(c10::make_intrusive<BodyLaunch>(info_, std::move(body)), reads,
                                writes);
}

at::Tensor make_blank(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType type,
                      c10::Device device) {
  return hooks::make_blank(sizes, strides, type, device);
}

at::Tensor reinterpret(const at::Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                       std::int64_t further_offset) {
  const bool is_guarded = CheckpointStorage::guarded(&dense_storage_of(tensor)) != nullptr;
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  at::Tensor plain =
      lay_over(storage, tensor, sizes, strides, tensor.storage_offset() + further_offset);
  if (!is_guarded) return plain;
  const c10::TensorImpl& impl = *plain.unsafeGetTensorImpl();
  return at::Tensor(
      checkpoint_tensor::CheckpointTensorImpl::make(impl, storage, impl.version_counter()));
}

bool is_aligned(const at::Tensor& tensor, std::size_t bytes) {
  c10::StorageImpl& storage = dense_storage_of(tensor);
  const locking::Lock lock;
  // Each buffer of a checkpoint storage comes from the allocator, and so is aligned but for this.
  const CheckpointStorage* ours = CheckpointStorage::tracked(&storage);
  const auto address =
      ours != nullptr
          ? checkpoint_tensor::Slot::of(*ours->value).padding
          : reinterpret_cast<std::uintptr_t>(storage._mutable_data_ptr_no_checks().get());
  return (address + tensor.storage_offset() * tensor.itemsize()) % bytes == 0;
}

std::uintptr_t storage_number(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return operators::is_ordinary(impl) ? reinterpret_cast<std::uintptr_t>(peek_storage(impl)) : 0;
}

std::size_t storage_bytes(const at::Tensor& tensor) { return dense_storage_of(tensor).nbytes(); }

void after_unseen_write(const at::Tensor& tensor) {
  c10::StorageImpl& storage = dense_storage_of(tensor);
  const locking::Lock lock;
  runtime::Process::get(lock).writes.after_unseen_write(storage);
}

at::Tensor borrow(const at::Tensor& tensor) {
  const c10::StorageImpl& storage = dense_storage_of(tensor);
  return lay_over(
      device::borrow_storage(storage.data(), static_cast<engine::Bytes>(storage.nbytes()),
                             storage.device()),
      tensor, tensor.sizes(), tensor.strides(), tensor.storage_offset());
}

at::Tensor with_own_memory(const at::Tensor& tensor) {
  const c10::StorageImpl& storage = dense_storage_of(tensor);
  if (storage.resizable() || !tensor.is_cpu()) return tensor;
  c10::Storage copy(c10::Storage::use_byte_size_t(), static_cast<std::int64_t>(storage.nbytes()),
                    c10::GetAllocator(c10::kCPU), /*resizable=*/true);
  std::copy_n(static_cast<const char*>(storage.data()), storage.nbytes(),
              static_cast<char*>(copy.mutable_data()));
  return lay_over(std::move(copy), tensor, tensor.sizes(), tensor.strides(),
                  tensor.storage_offset());
}

}  // namespace dtr::internal
