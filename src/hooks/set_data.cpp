#include "checkpoint_tensor/kernel_scope.h"
#include "hooks/special_kernels.h"
#include "overloads/view.h"
#include "runtime/runtime.h"

namespace dtr::hooks {
namespace {

// A loop that gives every weight new data may run no operator, after which this is done otherwise.
void convert_earlier_new_data() {
  if (!runtime::AllowedTensors::has_ever_had_any() || !checkpoint_tensor::is_intercepting()) return;
  const locking::Lock lock;
  for (runtime::Runtime* one : runtime::Runtime::all(lock)) one->offloadables().convert_new_data();
}

bool before_set_data(const at::Tensor& self, const at::Tensor& from) {
  convert_earlier_new_data();
  const c10::TensorImpl& target = *self.unsafeGetTensorImpl();
  auto* storage = runtime::CheckpointStorage::tracked(checkpoint_tensor::peek_storage(from));
  // Module.to gives each weight and gradient its own data again, if it has nothing to change.
  const bool changes_nothing =
      storage != nullptr && storage == checkpoint_tensor::peek_storage(target) &&
      checkpoint_tensor::GuardedTensorImpl::is(target) &&
      storage->becomes_offloadable == runtime::CheckpointStorage::Offloadable::kAfterLoans;
  if (storage != nullptr && !changes_nothing) {
    const locking::Lock lock;
    runtime::TrackedStorages::of(lock, *storage).keep(*storage);
  }
  if (!changes_nothing && runtime::AllowedTensors::has_ever_had_any()) {
    const locking::Lock lock;
    const auto* old = runtime::CheckpointStorage::from(checkpoint_tensor::peek_storage(target));
    if (runtime::Process::get(lock).allowed.contains(target) ||
        (old != nullptr && old->is_offloaded_gradient)) {
      for (runtime::Runtime* one : runtime::Runtime::all(lock))
        one->offloadables().on_new_data(target);
    }
  }
  overloads::before_version_moves(*self.unsafeGetTensorImpl());
  return self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

}  // namespace

c10::OperatorHandle hook_set_data() {
  using Key = c10::DispatchKey;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const auto op = dispatcher.findSchemaOrThrow("aten::_has_compatible_shallow_copy_type", "");
  // Autograd's keys come first, and inference tensors have only their backend's.
  for (const Key key : {Key::AutogradCPU, Key::AutogradCUDA, Key::AutogradXPU, Key::AutogradMPS,
                        Key::AutogradPrivateUse1, Key::AutogradMeta, Key::CPU, Key::CUDA, Key::XPU,
                        Key::MPS, Key::PrivateUse1, Key::Meta, checkpoint_tensor::kDispatchKey}) {
    if (op.hasKernelForDispatchKey(key)) continue;
    register_for_good(op.operator_name(), key,
                      c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(before_set_data)));
  }
  return op;
}

}  // namespace dtr::hooks
