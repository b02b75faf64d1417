#include <ATen/ops/empty_ops.h>
#include <ATen/ops/empty_strided_ops.h>

#include "checkpoint_tensor/kernel_scope.h"
#include "hooks/special_kernels.h"
#include "overloads/call.h"
#include "runtime/runtime.h"

namespace dtr::hooks {
namespace {

// The arguments that every factory has.
struct FactoryOptions {
  std::optional<c10::ScalarType> type;
  std::optional<c10::Layout> layout;
  std::optional<c10::Device> device;
  std::optional<bool> pinned;

  c10::DispatchKeySet keys() const {
    return c10::DispatchKeySet(c10::computeDispatchKey(type, layout, device));
  }

  bool should_record() const {
    using runtime::Runtime;
    if (!checkpoint_tensor::is_intercepting() || !device || pinned.value_or(false) ||
        !keys().has(c10::DispatchKey::Dense) || locking::is_locked()) {
      return false;
    }
    const locking::Lock lock;
    return std::ranges::any_of(Runtime::all(lock), &Runtime::takes_factories);
  }
};

template <typename Op>
const operators::OperatorInfo& info_of() {
  static const auto* const info = new operators::OperatorInfo(
      c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name));
  return *info;
}

template <typename Op, typename... Args>
at::Tensor record_factory(c10::DispatchKeySet keys, const Args&... args) {
  torch::jit::Stack stack{c10::IValue(args)...};
  overloads::run_boxed_call(info_of<Op>(), keys, stack);
  return std::move(stack.back()).toTensor();
}

// This and the next two take the place of PyTorch's choice of a backend. Every kernel in the
// process allocates through the first two, so they box nothing unless they record.
at::Tensor select_empty(c10::SymIntArrayRef sizes, std::optional<c10::ScalarType> type,
                        std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                        std::optional<bool> pinned, std::optional<c10::MemoryFormat> format) {
  using Op = at::_ops::empty_memory_format;
  const FactoryOptions options{type, layout, device, pinned};
  return options.should_record()
             ? record_factory<Op>(options.keys(), sizes, type, layout, device, pinned, format)
             : Op::redispatch(options.keys(), sizes, type, layout, device, pinned, format);
}

at::Tensor select_empty_strided(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides,
                                std::optional<c10::ScalarType> type,
                                std::optional<c10::Layout> layout,
                                std::optional<c10::Device> device, std::optional<bool> pinned) {
  using Op = at::_ops::empty_strided;
  const FactoryOptions options{type, layout, device, pinned};
  return options.should_record()
             ? record_factory<Op>(options.keys(), sizes, strides, type, layout, device, pinned)
             : Op::redispatch(options.keys(), sizes, strides, type, layout, device, pinned);
}

class Factory final : public c10::OperatorKernel {
 public:
  explicit Factory(const c10::OperatorHandle& op) : info_(op) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    const auto last = std::span(*stack).last(4);
    const FactoryOptions options{last[0].toOptional<c10::ScalarType>(),
                                 last[1].toOptional<c10::Layout>(),
                                 last[2].toOptional<c10::Device>(), last[3].toOptional<bool>()};
    if (options.should_record()) {
      overloads::run_boxed_call(info_, options.keys(), *stack);
    } else {
      op.redispatchBoxed(options.keys(), stack);
    }
  }

 private:
  operators::OperatorInfo info_;
};

}  // namespace

void hook_factories() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const auto take_over = [](const c10::OperatorName& name, c10::KernelFunction kernel) {
    register_for_good(name, c10::DispatchKey::BackendSelect, std::move(kernel));
  };
  // randn, linspace and most others fill what one of these two has made, and so follow.
  take_over({"aten::empty", "memory_format"},
            c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(select_empty)));
  take_over({"aten::empty_strided", ""},
            c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(select_empty_strided)));
  const std::vector<c10::OperatorName> others{
      {"aten::zeros", ""},       {"aten::ones", ""},        {"aten::full", ""},
      {"aten::arange", ""},      {"aten::arange", "start"}, {"aten::arange", "start_step"},
      {"aten::eye", ""},         {"aten::eye", "m"},        {"aten::tril_indices", ""},
      {"aten::triu_indices", ""}};
  for (const c10::OperatorName& name : others) {
    const auto op = dispatcher.findSchemaOrThrow(name.name.c_str(), name.overload_name.c_str());
    take_over(name, c10::KernelFunction::makeFromBoxedKernel(
                        c10::BoxedKernel::makeFromFunctor(std::make_unique<Factory>(op))));
  }
}

at::Tensor make_blank(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType type,
                      c10::Device device) {
  const FactoryOptions options{type, c10::kStrided, device, false};
  return record_factory<at::_ops::empty_strided>(options.keys(), sizes, strides, type,
                                                 c10::kStrided, device, false);
}

}  // namespace dtr::hooks
