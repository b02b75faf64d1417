// Call: what an accelerator needs, whose kernels run later.
#include <ATen/Context.h>
#include <c10/util/hash.h>

#include "overloads/call.h"

namespace dtr::overloads {

// See Note [Work that the program does not know of].
void Call::await_replays(const c10::Stream& stream) {
  const bool one_stream = !runtime_->accelerator()->has_own_uses_beside(stream);
  for (const Argument& argument : tensors_) {
    c10::StorageImpl* storage = argument.storage();
    if (storage == nullptr || argument.shape_only) continue;
    if (one_stream && storage->device() == stream.device()) continue;
    if (Runtime* owner = Runtime::find_active(storage->device())) {
      owner->device().await_own_uses(storage->_mutable_data_ptr_no_checks().get(),
                                     argument.written);
    }
  }
}

// See Note [Convolution engines].
bool Call::is_bound_to_thread() const {
  return stream_ && info_.has(kConvolution) && !runtime_->settings().replay_nondeterministic;
}

// What one of autograd's threads computes may be read by the thread that called backward().
bool Call::would_be_replayed_elsewhere() const {
  return phase_.backward_task >= 0 && is_bound_to_thread() &&
         c10::AutogradState::get_tls_state().get_multithreading_enabled() &&
         (at::globalContext().benchmarkCuDNN() || runtime_->accelerator()->has_shown_a_failure());
}

// PyTorch's own key has more in it, so calls with different keys here never share an engine.
std::uint64_t Call::engine_key() const {
  const auto hash_of = [&](int argument) {
    return c10::hash<c10::IntArrayRef>()(values_[argument].toTensor().sizes());
  };
  // A transposed convolution runs the backward kernels of a plain one, and the other way round.
  const bool transposed = info_.is_transposed(values_);
  const bool backward_kernels = info_.is_backward != transposed;
  const std::uint64_t shape = backward_kernels ? 0 : hash_of(0);
  return c10::hash_combine(hash_of(info_.weight), shape) | 1;
}

// These were placed as if they would be movable; see Note [A full card].
void Call::pack_low(std::span<const NewResult> unadopted) {
  for (const NewResult& result : unadopted) {
    c10::StorageImpl& storage = *checkpoint_tensor::peek_storage(*result.impl);
    runtime_->placer()->pack_low(storage._mutable_data_ptr_no_checks(),
                                 static_cast<Bytes>(storage.nbytes()));
  }
}

void Call::note_graph_writes() {
  device::Device& device = runtime_->device();
  for (const Argument& argument : tensors_) {
    if (argument.written && argument.is_on(device.id())) {
      device.note_graph_write(*argument.storage());
    }
  }
  checkpoint_tensor::for_each_tensor(results_, [&](const at::Tensor& result, Place) {
    c10::StorageImpl* storage = checkpoint_tensor::peek_storage(*result.unsafeGetTensorImpl());
    if (storage != nullptr) device.note_graph_write(*storage);
  });
}

}  // namespace dtr::overloads
