#include "overloads/view.h"

#include <c10/util/ScopeExit.h>

#include "checkpoint_tensor/kernel_scope.h"
#include "runtime/history/new_results.h"
#include "runtime/inputs/unwatched_writes.h"
#include "runtime/process.h"

namespace dtr::overloads {

void before_version_moves(const c10::TensorImpl& tensor) {
  if (checkpoint_tensor::kCanWatchWrites) return;
  const locking::Lock lock;
  runtime::before_version_moves(runtime::Process::get(lock).writes, tensor);
}

void run_view(const operators::OperatorInfo& info, c10::DispatchKeySet keys,
              torch::jit::Stack& stack) {
  operators::Arguments tensors(info, std::span(stack).last(info.argument_count),
                               operators::Lifetime::kEndsInKernel);
  for (const operators::Argument& argument : tensors) {
    if (argument.written) before_version_moves(argument.impl());
  }
  tensors.grant();
  {
    const checkpoint_tensor::KernelScope scope;
    info.handle.redispatchBoxed(keys, &stack);
  }
  runtime::wrap_aliases(std::span(stack).last(info.return_count));
}

at::Tensor run_view_of(const at::Tensor& base, c10::function_ref<at::Tensor()> kernel) {
  const checkpoint_tensor::KernelScope scope;
  auto* storage =
      checkpoint_tensor::CheckpointStorage::guarded(checkpoint_tensor::peek_storage(base));
  if (storage == nullptr) return kernel();
  ++storage->kernels;
  const auto revoke = c10::make_scope_exit([&] { --storage->kernels; });
  at::Tensor result = kernel();
  std::optional<at::Tensor> ours = runtime::wrap_alias(result);
  return ours ? std::move(*ours) : std::move(result);
}

}  // namespace dtr::overloads
