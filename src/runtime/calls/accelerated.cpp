#include "runtime/calls/accelerated.h"

#include <ATen/Context.h>
#include <c10/util/hash.h>

#include "runtime/card/convolutions.h"

namespace dtr::runtime {
namespace {

bool is_bound_to_thread(const Call& call, const Circumstances& at, const Settings& settings) {
  return at.stream && call.info.has(Quirk::kConvolution) && !settings.replay_nondeterministic;
}

// PyTorch's own key has more in it, so calls with different keys here never share an engine.
std::uint64_t engine_key(const Call& call) {
  const auto hash_of = [&](int argument) {
    return c10::hash<c10::IntArrayRef>()(call.values[argument].toTensor().sizes());
  };
  // A transposed convolution runs the backward kernels of a plain one, and the other way round.
  const bool backward_kernels =
      call.info.has(Quirk::kBackward) != call.info.is_transposed(call.values);
  const std::uint64_t shape = backward_kernels ? 0 : hash_of(0);
  return c10::hash_combine(hash_of(call.info.weight), shape) | 1;
}

}  // namespace

void await_own_work(const Call& call, const c10::Stream& stream) {
  const bool one_stream = !device::Accelerator::find(stream.device())->has_own_uses_beside(stream);
  for (const Argument& argument : call.tensors) {
    c10::StorageImpl* storage = argument.storage();
    if (storage == nullptr || argument.shape_only) continue;
    if (one_stream && storage->device() == stream.device()) continue;
    if (device::Accelerator* owner = device::Accelerator::find(storage->device())) {
      owner->await_own_uses(storage->_mutable_data_ptr_no_checks().get(), argument.written);
    }
  }
}

replay::Recipe::Convolution describe_convolution(const Call& call, const Circumstances& at,
                                                 const Settings& settings) {
  if (!at.stream || !call.info.has(Quirk::kConvolution)) return {};
  if (!is_bound_to_thread(call, at, settings)) return {.engine_key = engine_key(call)};
  return {engine_key(call), this_thread_number(), at::globalContext().benchmarkCuDNN()};
}

// What one of autograd's threads computes may be read by the thread that called backward().
bool would_be_replayed_elsewhere(const Call& call, const Circumstances& at,
                                 const Settings& settings) {
  return at.position.in_backward && is_bound_to_thread(call, at, settings) &&
         c10::AutogradState::get_tls_state().get_multithreading_enabled() &&
         (at::globalContext().benchmarkCuDNN() ||
          device::Accelerator::find(at.device)->has_shown_a_failure());
}

void note_graph_writes(const Call& call, std::span<const c10::IValue> results,
                       device::Device& device) {
  for (const Argument& argument : call.tensors) {
    if (argument.written && argument.is_on(device.id())) {
      device.note_graph_write(*argument.storage());
    }
  }
  replay::for_each_tensor(results, [&](const at::Tensor& result, replay::Place) {
    c10::StorageImpl* storage = checkpoint_tensor::peek_storage(result);
    if (storage != nullptr) device.note_graph_write(*storage);
  });
}

}  // namespace dtr::runtime
