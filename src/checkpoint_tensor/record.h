// A call, kept so that it can be run again. It holds none of its tensors, only their layouts.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/impl/SizesAndStrides.h>

#include "checkpoint_tensor/kernel_state.h"
#include "checkpoint_tensor/recycled.h"
#include "checkpoint_tensor/stack.h"
#include "engine/graph.h"

namespace c10 {
class OperatorHandle;
}

namespace dtr::checkpoint_tensor {

struct TensorArgument {
  static constexpr int kShapeOnly = -1;
  static constexpr int kDistinct = -1;

  TensorArgument(const c10::TensorImpl& impl, Place place);
  at::Tensor rebuild(c10::Storage storage) const;
  bool has_layout_of(const c10::TensorImpl& impl) const;

  Place place;
  int input = kShapeOnly;  // Its index among the engine operator's inputs.
  // The earlier of the record's tensors that was this very tensor. Some kernels ask is_same().
  int same_as = kDistinct;
  bool requires_grad;
  caffe2::TypeMeta type;
  c10::DispatchKeySet keys;  // With the conjugate, negative and inference bits.
  std::int64_t offset;
  c10::impl::SizesAndStrides layout;
};

struct Record final : engine::Payload, Recycled<Record> {
  static constexpr int kNone = -1;

  Record(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Device device,
         bool pointwise)
      : op(op), keys(keys), device(device), state(device.type(), pointwise) {}

  // Runs the operator over `inputs`, one storage for each of the engine operator's inputs, and
  // returns the storages of its result tensors, in order.
  std::vector<c10::Storage> run(std::span<const c10::Storage> inputs) const;

  const c10::OperatorHandle& op;
  c10::DispatchKeySet keys;
  c10::Device device;
  KernelState state;
  c10::SmallVector<c10::IValue, 3> arguments;  // Undefined at the places of `tensors`.
  c10::SmallVector<TensorArgument, 2> tensors;
  // For each of the engine operator's outputs, its index among the result tensors, or kNone if it
  // overwrites an input.
  c10::SmallVector<int, 2> results;
  // Inputs that the operator writes and that are no output: a replay writes to copies.
  c10::SmallVector<int, 2> scratch_inputs;
  at::Generator generator;  // As it was before the call; undefined if nothing is drawn.
  int generator_argument = kNone;
  std::optional<c10::Stream> stream;
  std::uint64_t signature = 0;
  // For a convolution on an accelerator; see Note [Convolution engines].
  std::uint64_t engine_key = 0;
  std::uint64_t thread = 0;  // 0 if any thread will do.
  bool is_tuned = false;     // Under cudnn.benchmark.
};

// Tells replays that this is a forked child, where the parent's OpenMP workers do not exist.
void note_forked_child();

}  // namespace dtr::checkpoint_tensor
