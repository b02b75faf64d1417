#include "overloads/view.h"

#include <c10/util/ScopeExit.h>

#include "checkpoint_tensor/kernel_scope.h"
#include "checkpoint_tensor/write_watch.h"
#include "locking/lock.h"
#include "runtime/runtime.h"
#include "runtime/writes.h"

namespace dtr::overloads {
namespace {

using checkpoint_tensor::CheckpointTensorImpl;

CheckpointStorage* guarded_storage_of(const at::Tensor& tensor) {
  return CheckpointStorage::guarded(checkpoint_tensor::peek_storage(*tensor.unsafeGetTensorImpl()));
}

// The checkpoint tensor to return in the result's place, if it needs one.
std::optional<at::Tensor> wrap_alias(const at::Tensor& result) {
  const c10::TensorImpl& impl = *result.unsafeGetTensorImpl();
  CheckpointStorage* storage = guarded_storage_of(result);
  if (storage == nullptr || checkpoint_tensor::GuardedTensorImpl::is(impl) || !is_ordinary(impl))
    return std::nullopt;
  if (impl.autograd_meta() != nullptr) {  // We could not carry it over.
    const locking::Lock lock;
    runtime::TrackedStorages::of(*storage).keep(*storage);
    return std::nullopt;
  }
  return at::Tensor(
      CheckpointTensorImpl::make(impl, impl.unsafe_storage(), impl.version_counter()));
}

}  // namespace

void before_version_moves(const c10::TensorImpl& tensor) {
  if (checkpoint_tensor::kCanWatchWrites) return;
  c10::StorageImpl* storage = checkpoint_tensor::peek_storage(tensor);
  if (storage != nullptr && CheckpointStorage::tracked(storage) == nullptr) {
    runtime::before_outside_write(*storage);
  }
}

void run_view(const OperatorInfo& info, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  Arguments tensors(info, std::span(stack).last(info.argument_count), Lifetime::kEndsInKernel);
  for (const Argument& argument : tensors) {
    if (argument.written) before_version_moves(argument.impl());
  }
  tensors.grant();
  {
    const checkpoint_tensor::KernelScope scope;
    info.handle.redispatchBoxed(keys, &stack);
  }
  wrap_aliases(std::span(stack).last(info.return_count));
}

at::Tensor run_view_of(const at::Tensor& base, c10::function_ref<at::Tensor()> kernel) {
  const checkpoint_tensor::KernelScope scope;
  auto* storage = guarded_storage_of(base);
  if (storage == nullptr) return kernel();
  ++storage->kernels;
  const auto revoke = c10::make_scope_exit([&] { --storage->kernels; });
  at::Tensor result = kernel();
  std::optional<at::Tensor> ours = wrap_alias(result);
  return ours ? std::move(*ours) : std::move(result);
}

void wrap_aliases(std::span<c10::IValue> results) {
  replay::for_each_tensor(results, [&](const at::Tensor& result, Place place) {
    if (auto ours = wrap_alias(result)) replay::put_tensor(results, place, std::move(*ours));
  });
}

}  // namespace dtr::overloads
