#include "overloads/view.h"

#include "checkpoint_tensor/interception.h"
#include "checkpoint_tensor/lock.h"
#include "checkpoint_tensor/runtime.h"
#include "checkpoint_tensor/write_watch.h"

namespace dtr::overloads {

using checkpoint_tensor::CheckpointTensorImpl;

void before_version_moves(const c10::TensorImpl& tensor) {
  if (checkpoint_tensor::kCanWatchWrites) return;
  c10::StorageImpl* storage = checkpoint_tensor::peek_storage(tensor);
  if (storage != nullptr && CheckpointStorage::managed(storage) == nullptr) {
    checkpoint_tensor::Runtime::before_write({&storage, 1});
  }
}

void run_view(const OperatorInfo& info, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  Arguments tensors(info, std::span(stack).last(info.argument_count));
  for (const Argument& argument : tensors) {
    if (argument.written) before_version_moves(argument.impl());
  }
  tensors.mark();
  {
    const checkpoint_tensor::KernelScope scope;
    info.handle.redispatchBoxed(keys, &stack);
  }
  wrap_aliases(std::span(stack).last(info.return_count));
}

void wrap_aliases(std::span<c10::IValue> results) {
  checkpoint_tensor::for_each_tensor(results, [&](const at::Tensor& result, Place place) {
    const c10::TensorImpl& impl = *result.unsafeGetTensorImpl();
    auto* storage = CheckpointStorage::managed(checkpoint_tensor::peek_storage(impl));
    if (storage == nullptr || CheckpointTensorImpl::is(impl) || !is_ordinary(impl)) {
      return;
    }
    if (impl.autograd_meta() != nullptr) {  // We could not carry it over.
      const checkpoint_tensor::Lock lock;
      storage->runtime.keep(*storage);
      return;
    }
    checkpoint_tensor::put_tensor(results, place,
                                  at::Tensor(CheckpointTensorImpl::make(impl, impl.unsafe_storage(),
                                                                        impl.version_counter())));
  });
}

}  // namespace dtr::overloads
