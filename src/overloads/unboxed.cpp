#include "overloads/unboxed.h"

#include <ATen/ops/_reshape_alias_ops.h>
#include <ATen/ops/_softmax_ops.h>
#include <ATen/ops/_to_copy_ops.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/as_strided_ops.h>
#include <ATen/ops/clone_ops.h>
#include <ATen/ops/copy_ops.h>
#include <ATen/ops/expand_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/permute_ops.h>
#include <ATen/ops/relu_ops.h>
#include <ATen/ops/select_ops.h>
#include <ATen/ops/slice_ops.h>
#include <ATen/ops/sum_ops.h>
#include <ATen/ops/t_ops.h>
#include <ATen/ops/transpose_ops.h>
#include <ATen/ops/unsqueeze_ops.h>
#include <ATen/ops/view_ops.h>

#include <unordered_map>

#include "checkpoint_tensor/kernel_scope.h"
#include "overloads/call.h"
#include "overloads/view.h"
#include "runtime/runtime.h"

namespace dtr::overloads {
namespace {

// A call's arguments as IValues. Those of tensors hold no reference.
template <std::size_t Count>
class LentValues {
 public:
  template <typename... Args>
  explicit LentValues(const Args&... args) : values{lend(args)...} {}
  LentValues(const LentValues&) = delete;
  LentValues& operator=(const LentValues&) = delete;
  ~LentValues() {
    for (c10::IValue& value : values) {
      if (value.isTensor()) value.toTensor().unsafeReleaseTensorImpl();
    }
  }

  std::array<c10::IValue, Count> values;

 private:
  static c10::IValue lend(const at::Tensor& tensor) {
    using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
    return at::Tensor(Pointer::reclaim(tensor.unsafeGetTensorImpl()));
  }
  static c10::IValue lend(const auto& other) { return other; }
};

template <typename Signature>
class UnboxedCall;

// For an operator that returns a new tensor, or writes its first argument and returns that.
template <typename Result, typename Self, typename... Rest>
class UnboxedCall<Result(Self, Rest...)> final : public c10::OperatorKernel {
 public:
  explicit UnboxedCall(const OperatorInfo& info)
      : info_(info), handle_(info.handle.typed<Result(Self, Rest...)>()) {}

  Result operator()(c10::DispatchKeySet keys, Self self, Rest... rest) {
    keys = keys & checkpoint_tensor::kKeysBelow;
    if (!runtime::Runtime::is_interception_needed()) return handle_.redispatch(keys, self, rest...);
    LentValues<1 + sizeof...(Rest)> arguments(self, rest...);
    c10::IValue result;
    const auto kernel = [&](std::vector<at::Tensor>* given) {
      if constexpr (std::is_reference_v<Result>) {
        if (given == nullptr) handle_.redispatch(keys, self, rest...);
        return std::span<c10::IValue>();
      } else {
        result =
            given == nullptr ? handle_.redispatch(keys, self, rest...) : std::move(given->front());
        return std::span(&result, 1);
      }
    };
    Call call{info_, keys, arguments.values, operators::Lifetime::kOutlastsKernel, kernel};
    run_call(call);
    if constexpr (std::is_reference_v<Result>) {
      return self;
    } else {
      return std::move(result).toTensor();
    }
  }

 private:
  const OperatorInfo& info_;
  c10::TypedOperatorHandle<Result(Self, Rest...)> handle_;
};

template <typename Signature>
class UnboxedView;

// For a view whose only tensor is its first argument.
template <typename... Rest>
class UnboxedView<at::Tensor(const at::Tensor&, Rest...)> final : public c10::OperatorKernel {
 public:
  explicit UnboxedView(const OperatorInfo& info)
      : handle_(info.handle.typed<at::Tensor(const at::Tensor&, Rest...)>()) {}

  at::Tensor operator()(c10::DispatchKeySet keys, const at::Tensor& self, Rest... rest) {
    const auto kernel = [&] {
      return handle_.redispatch(keys & checkpoint_tensor::kKeysBelow, self, rest...);
    };
    return runtime::Runtime::is_interception_needed() ? run_view_of(self, kernel) : kernel();
  }

 private:
  c10::TypedOperatorHandle<at::Tensor(const at::Tensor&, Rest...)> handle_;
};

// Equal for operators that are treated alike, and that have one C++ signature.
std::string describe_signature(const OperatorInfo& info) {
  std::string text = std::to_string(static_cast<int>(info.treatment));
  const c10::FunctionSchema& schema = info.handle.schema();
  for (const auto* part : {&schema.arguments(), &schema.returns()}) {
    for (const c10::Argument& argument : *part) {
      const bool written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
      text += argument.real_type()->str() + (written ? "!," : ",");
    }
    text += ';';
  }
  return text;
}

using MakeKernel = c10::KernelFunction (*)(const OperatorInfo&);
using Makers = std::unordered_map<std::string, MakeKernel>;

// Each example stands for all operators of its signature.
template <template <typename> typename Kernel, typename... Examples>
void add_signatures_of(Makers& makers) {
  const auto add = [&]<typename Example>(const Example& /*example*/) {
    using Functor = Kernel<typename Example::schema>;
    const OperatorInfo example(
        c10::Dispatcher::singleton().findSchemaOrThrow(Example::name, Example::overload_name));
    makers[describe_signature(example)] = [](const OperatorInfo& info) {
      return c10::KernelFunction::makeFromUnboxedFunctor<false, Functor>(
          std::make_unique<Functor>(info));
    };
  };
  (add(Examples()), ...);
}

Makers list_makers() {
  using namespace at::_ops;
  Makers makers;
  add_signatures_of<UnboxedView, t, view, transpose_int, unsqueeze, permute, expand, slice_Tensor,
                    select_int, _reshape_alias, as_strided>(makers);
  add_signatures_of<UnboxedCall, relu, mul_Tensor, mul_Scalar, add_Tensor, addmm, at::_ops::clone,
                    _to_copy, sum_dim_IntList, _softmax, relu_, mul__Tensor, add__Tensor, copy_>(
      makers);
  return makers;
}

}  // namespace

std::optional<c10::KernelFunction> make_unboxed_kernel(const OperatorInfo& info) {
  static const Makers& makers = *new Makers(list_makers());
  // An operator that draws is given another generator, and one with these quirks other storages.
  if (!info.is_builtin || info.seeded || info.outlasts_its_call()) return std::nullopt;
  const auto found = makers.find(describe_signature(info));
  if (found == makers.end()) return std::nullopt;
  try {
    return found->second(info);
  } catch (const c10::Error&) {
    return std::nullopt;  // The dispatcher knows it by another C++ signature after all.
  }
}

}  // namespace dtr::overloads
