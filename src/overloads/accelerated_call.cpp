// Call: what an accelerator needs, whose allocator asks nobody and whose kernels run later.
#include <ATen/Context.h>

#include <utility>

#include "checkpoint_tensor/interception.h"
#include "device/raw_tensor.h"
#include "overloads/call.h"
#include "overloads/estimates.h"

namespace dtr::overloads {

void Call::reserve_memory() {
  const Bytes limit = runtime_->engine().limit();
  if (limit == engine::kNoLimit) return;
  Bytes needed = known_.needed;
  reserved_ = known_.peak;
  if (known_.peak < 0) {
    needed = leaves_device_ ? 0 : predict_result_bytes(info_, tensors_, values()).value_or(0);
    reserved_ = needed + guess_workspace(needed);
  }
  const Bytes room = limit - runtime_->untracked().bytes_in_use();
  if (reserved_ + runtime_->device().rounding(reserved_) > room) {
    runtime_->limiter().reserve(needed, reserved_);
    runtime_->untracked().skip();
  }
}

// Room for a copy of the largest tensor involved.
Bytes Call::guess_workspace(Bytes result_bytes) const {
  Bytes largest = result_bytes;
  for (const Argument& argument : tensors_) {
    if (argument.shape_only || !is_ordinary(argument.impl())) continue;
    largest = std::max(largest, static_cast<Bytes>(argument.tensor.nbytes()));
  }
  // cuBLAS takes a workspace at the first product on each thread and stream, whatever its shape.
  const bool multiplies = info_.arithmetic == OperatorInfo::Arithmetic::kMatrixProduct;
  return std::max(largest, multiplies ? runtime_->call_statistics().blas_workspace : 0);
}

// See Note [Work that the program does not know of].
void Call::await_replays() {
  for (const Argument& argument : tensors_) {
    c10::StorageImpl* storage = argument.storage();
    if (storage == nullptr || argument.shape_only) continue;
    if (Runtime* owner = Runtime::find_active(storage->device())) {
      owner->device().await_own_uses(storage->_mutable_data_ptr_no_checks().get(),
                                     argument.written);
    }
  }
}

// It can if it writes nothing but what its record has a copy of, such as running statistics.
bool Call::can_be_undone() const {
  if (capturing_ || !info_.is_builtin || info_.has(kNeverReplay) || info_.has(kKeepsArguments)) {
    return false;
  }
  return !tensors_.any([&](const Argument& argument) {
    if (!argument.written) return false;
    const bool is_copied = std::cmp_greater_equal(argument.input, inputs_.size());
    const bool is_empty_reserve = info_.has(kWritesWorkspace) && argument.tensor.numel() == 0;
    return !is_copied && !is_empty_reserve;
  });
}

void Call::run_kernel_with_retries(device::FirstDraw* draw) {
  const c10::SmallVector<c10::IValue, 8> arguments(values().begin(), values().end());
  const std::size_t below = stack_.size() - arguments.size();
  const auto run = [&] {
    const checkpoint_tensor::KernelScope scope;
    info_.handle.redispatchBoxed(keys_, &stack_);
  };
  const auto undo = [&] {
    failures_ = runtime_->device().failed_allocations();
    if (draw != nullptr) draw->rewind();
    stack_.resize(below);
    stack_.insert(stack_.end(), arguments.begin(), arguments.end());
    for (const Argument& argument : tensors_) {
      if (!argument.written || std::cmp_less(argument.input, inputs_.size())) continue;
      const c10::Storage old =
          runtime_->held().view(*externals_[argument.input - inputs_.size()], info_.name);
      device::copy_bytes(argument.storage()->_mutable_data_ptr_no_checks().get(), old.data(),
                         static_cast<Bytes>(old.nbytes()), old.device());
    }
  };
  runtime_->with_retries(std::max(reserved_, known_.peak), run, undo);
}

void Call::learn(Bytes peak, Bytes result_bytes) {
  if (capturing_) return note_graph_writes();
  device::CallStatistics& statistics = runtime_->call_statistics();
  const bool is_first = known_.peak < 0;
  if (is_first && info_.arithmetic == OperatorInfo::Arithmetic::kMatrixProduct) {
    constexpr Bytes kLargestBlasWorkspace = Bytes{64} << 20;
    statistics.blas_workspace =
        std::clamp(peak - result_bytes, statistics.blas_workspace, kLargestBlasWorkspace);
  }
  // cuDNN's search for an algorithm takes whatever memory is free, once.
  if (is_first && info_.arithmetic == OperatorInfo::Arithmetic::kConvolution &&
      at::globalContext().benchmarkCuDNN()) {
    peak = std::min(peak, 2 * result_bytes);
  }
  // A first call may set a library up. Over a list, the sum of the allocations can be far above
  // their peak.
  const Bytes needed =
      is_first || info_.takes_tensor_lists ? result_bytes : std::min(peak, known_.peak);
  statistics.set_memory(signature_, peak, needed, result_bytes);

  // cuDNN survives a failed allocation by taking another algorithm, for good but on this thread
  // alone. A replay on autograd's thread would give other bits.
  if (runtime_->device().failed_allocations() != failures_) {
    statistics.set_unstable(signature_);
    known_.unstable = true;
  }
  if (!record_) return;
  record_->signature = signature_;
  record_->peak = peak;
  record_->needed = needed;
}

void Call::note_graph_writes() {
  device::Device& device = runtime_->device();
  for (const Argument& argument : tensors_) {
    if (argument.written && argument.is_on(device.id())) {
      device.note_graph_write(*argument.storage());
    }
  }
  checkpoint_tensor::for_each_tensor(results(), [&](const at::Tensor& result, Place) {
    c10::StorageImpl* storage = checkpoint_tensor::peek_storage(*result.unsafeGetTensorImpl());
    if (storage != nullptr) device.note_graph_write(*storage);
  });
}

}  // namespace dtr::overloads
