#include "replay/operator_recipe.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <future>

#include "checkpoint_tensor/kernel_scope.h"
#include "device/raw_tensor.h"
#include "locking/lock.h"
#include "replay/process_state.h"
#include "replay/random.h"
#include "replay/running_convolution.h"

namespace dtr::replay {

namespace {

// `x.data = inference_tensor` leaves x its version, so that it may still be written in any mode.
c10::DispatchKeySet keys_for_replay(const c10::TensorImpl& impl) {
  const c10::DispatchKeySet keys = impl.key_set();
  if (!impl.version_counter().enabled() || keys.has_any(c10::inplace_or_view_ks)) return keys;
  return keys | c10::getAutogradRelatedKeySetFromBackend(keys.highestBackendKey());
}

}  // namespace

TensorArgument::TensorArgument(const c10::TensorImpl& impl, Place place)
    : place(place), requires_grad(impl.requires_grad()), type(impl.dtype()),
      keys(keys_for_replay(impl)), offset(impl.storage_offset()) {
  layout.set_sizes(impl.sizes());
  layout.set_strides(impl.strides());
}

bool TensorArgument::has_layout_of(const c10::TensorImpl& impl) const {
  return layout.sizes_arrayref() == impl.sizes() && layout.strides_arrayref() == impl.strides() &&
         offset == impl.storage_offset() && keys == impl.key_set();
}

checkpoint_tensor::ByteRange TensorArgument::viewed_bytes() const {
  std::int64_t last = offset;
  for (std::size_t d = 0; d < layout.size(); ++d)
    last += (layout.size_at(d) - 1) * layout.stride_at(d);
  return {offset * item_bytes(), (last + 1) * item_bytes()};
}

at::Tensor TensorArgument::rebuild(c10::Storage storage) const {
  auto impl =
      c10::make_intrusive<c10::TensorImpl>(c10::TensorImpl::VIEW, std::move(storage), keys, type);
  impl->set_sizes_and_strides(layout.sizes_arrayref(), layout.strides_arrayref(), offset);
  if (requires_grad && !impl->is_inference()) impl->set_requires_grad(true);
  return at::Tensor(std::move(impl));
}

void OperatorRecipe::run_kernel(torch::jit::Stack& stack) const {
  using checkpoint_tensor::KernelScope;
  std::optional<RepeatedDraw> draw;
  if (generator_argument != kNoArgument && generator.defined()) {
    stack[generator_argument] = generator.clone();
  } else if (generator.defined()) {
    draw.emplace(generator);
  }
  const KernelState::Guard state(state_);
  std::optional<RunningConvolution> running;
  if (convolution.engine_key != 0) {
    running.emplace(convolution.engine_key, RunningConvolution::Run::kReplay);
  }
  KernelScope(name_, /*trusted=*/true, /*recorded=*/true)
      .run([&] { op_.redispatchBoxed(keys_, &stack); }, KernelScope::Shortage::kNone);
}

void OperatorRecipe::run_in_its_state(c10::function_ref<void()> work) const {
  const KernelState::Guard state(state_);
  const auto hidden = device::hide_operators();
  work();
}

std::vector<c10::Storage> OperatorRecipe::run(std::span<const c10::Storage> inputs) const {
  DTR_REQUIRE(!locking::is_locked());
  torch::jit::Stack stack = copy_values(arguments);
  c10::SmallVector<at::Tensor, 4> rebuilt;
  for (const TensorArgument& tensor : tensors) {
    if (tensor.same_as != TensorArgument::kDistinct) {
      rebuilt.push_back(at::Tensor(rebuilt[tensor.same_as]));
    } else if (tensor.input == TensorArgument::kShapeOnly) {
      rebuilt.push_back(tensor.rebuild(device::borrow_storage(nullptr, 0, device_)));
    } else {
      rebuilt.push_back(tensor.rebuild(inputs[tensor.input]));
    }
    put_tensor(stack, tensor.place, rebuilt.back());
  }
  if (is_forked_child() && state_.threads() > 1) {
    // This thread's OpenMP team died in the fork, and using it would hang. A new thread gets a new
    // team.
    locking::block_on([&] { std::async(std::launch::async, [&] { run_kernel(stack); }).get(); });
  } else {
    run_kernel(stack);
  }
  std::vector<c10::Storage> storages;
  for_each_tensor(stack, [&](const at::Tensor& result, Place) {
    storages.push_back(result.unsafeGetTensorImpl()->unsafe_storage());
  });
  return storages;
}

}  // namespace dtr::replay
