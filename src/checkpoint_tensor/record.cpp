#include "checkpoint_tensor/record.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <future>

#include "checkpoint_tensor/convolutions.h"
#include "checkpoint_tensor/interception.h"
#include "checkpoint_tensor/lock.h"
#include "device/random.h"
#include "device/raw_tensor.h"

namespace dtr::checkpoint_tensor {
namespace {

bool in_forked_child = false;

void run_kernel(const Record& record, torch::jit::Stack& stack) {
  std::optional<device::RepeatedDraw> draw;
  if (record.generator_argument != Record::kNone && record.generator.defined()) {
    stack[record.generator_argument] = record.generator.clone();
  } else if (record.generator.defined()) {
    draw.emplace(record.generator);
  }
  const KernelState::Guard state(record.state);
  std::optional<ConvolutionScope> convolution;
  if (record.engine_key != 0)
    convolution.emplace(record.engine_key, ConvolutionScope::Run::kReplay);
  KernelScope(/*trusted=*/true, /*recorded=*/true)
      .run([&] { record.op.redispatchBoxed(record.keys, &stack); }, KernelScope::Shortage::kNone);
}

}  // namespace

void note_forked_child() { in_forked_child = true; }

TensorArgument::TensorArgument(const c10::TensorImpl& impl, Place place)
    : place(place),
      requires_grad(impl.requires_grad()),
      type(impl.dtype()),
      keys(impl.key_set()),
      offset(impl.storage_offset()) {
  layout.set_sizes(impl.sizes());
  layout.set_strides(impl.strides());
}

bool TensorArgument::has_layout_of(const c10::TensorImpl& impl) const {
  return layout.sizes_arrayref() == impl.sizes() && layout.strides_arrayref() == impl.strides() &&
         offset == impl.storage_offset() && keys == impl.key_set();
}

at::Tensor TensorArgument::rebuild(c10::Storage storage) const {
  auto impl =
      c10::make_intrusive<c10::TensorImpl>(c10::TensorImpl::VIEW, std::move(storage), keys, type);
  impl->set_sizes_and_strides(layout.sizes_arrayref(), layout.strides_arrayref(), offset);
  if (requires_grad && !impl->is_inference()) impl->set_requires_grad(true);
  return at::Tensor(std::move(impl));
}

std::vector<c10::Storage> Record::run(std::span<const c10::Storage> inputs) const {
  torch::jit::Stack stack = copy_values(arguments);
  c10::SmallVector<at::Tensor, 4> rebuilt;
  for (const TensorArgument& tensor : tensors) {
    if (tensor.same_as != TensorArgument::kDistinct) {
      rebuilt.push_back(at::Tensor(rebuilt[tensor.same_as]));
    } else if (tensor.input == TensorArgument::kShapeOnly) {
      rebuilt.push_back(tensor.rebuild(device::borrow_storage(nullptr, 0, device)));
    } else {
      rebuilt.push_back(tensor.rebuild(inputs[tensor.input]));
    }
    put_tensor(stack, tensor.place, rebuilt.back());
  }
  {
    const Loan loan;
    if (in_forked_child && state.threads() > 1) {
      // This thread's OpenMP team died in the fork, and using it would hang. A new thread gets a
      // new team.
      block_on([&] { std::async(std::launch::async, [&] { run_kernel(*this, stack); }).get(); });
    } else {
      run_kernel(*this, stack);
    }
  }
  std::vector<c10::Storage> storages;
  for_each_tensor(stack, [&](const at::Tensor& result, Place) {
    storages.push_back(result.unsafeGetTensorImpl()->unsafe_storage());
  });
  return storages;
}

}  // namespace dtr::checkpoint_tensor
