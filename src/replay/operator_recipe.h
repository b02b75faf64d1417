// A call, kept so that it can be run again. It holds none of its tensors, only their layouts.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/impl/SizesAndStrides.h>

#include "checkpoint_tensor/byte_range.h"
#include "checkpoint_tensor/recycled.h"
#include "replay/kernel_state.h"
#include "replay/recipe.h"
#include "replay/stack.h"

namespace c10 {
class OperatorHandle;
}

namespace dtr::replay {

struct TensorArgument {
  static constexpr int kShapeOnly = -1;
  static constexpr int kDistinct = -1;

  TensorArgument(const c10::TensorImpl& impl, Place place);
  at::Tensor rebuild(c10::Storage storage) const;
  bool has_layout_of(const c10::TensorImpl& impl) const;
  engine::Bytes item_bytes() const { return static_cast<engine::Bytes>(type.itemsize()); }
  checkpoint_tensor::ByteRange viewed_bytes() const;

  Place place;
  int input = kShapeOnly;  // Its index among the engine operator's inputs.
  // The earlier of the recipe's tensors that was this very tensor. Some kernels ask is_same().
  int same_as = kDistinct;
  bool requires_grad;
  caffe2::TypeMeta type;
  c10::DispatchKeySet keys;  // With the conjugate, negative and inference bits.
  std::int64_t offset;
  c10::impl::SizesAndStrides layout;
};

class OperatorRecipe final : public Recipe, public checkpoint_tensor::Recycled<OperatorRecipe> {
 public:
  static constexpr int kNoArgument = -1;

  // Notes the state of this thread and of the process, as the first run is about to find it.
  OperatorRecipe(const c10::OperatorHandle& op, std::string_view name, c10::DispatchKeySet keys,
                 c10::Device device, bool pointwise)
      : op_(op), name_(name), keys_(keys), device_(device), state_(device.type(), pointwise) {}

  std::vector<c10::Storage> run(std::span<const c10::Storage> inputs) const override;
  // Runs the kernel on other arguments, in the state of the first run.
  void run_kernel(torch::jit::Stack& stack) const;

  // The same for other work that stands in for the kernel.
  void run_in_its_state(c10::function_ref<void()> work) const;

  const c10::OperatorHandle& handle() const { return op_; }
  std::string_view name() const { return name_; }
  c10::Device device() const { return device_; }
  int threads() const { return state_.threads(); }

  c10::SmallVector<c10::IValue, 3> arguments;  // Undefined at the places of `tensors`.
  c10::SmallVector<TensorArgument, 2> tensors;
  at::Generator generator;  // As it was before the call; undefined if nothing is drawn.
  int generator_argument = kNoArgument;
  std::int32_t block_rows = 0;  // See Note [Split calls].

 private:
  const c10::OperatorHandle& op_;
  std::string_view name_;
  c10::DispatchKeySet keys_;
  c10::Device device_;
  KernelState state_;
};

}  // namespace dtr::replay
