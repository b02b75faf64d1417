#include "overloads/constants.h"

#include "checkpoint_tensor/interception.h"
#include "checkpoint_tensor/silence.h"
#include "overloads/call.h"

namespace dtr::overloads {
namespace {

// Takes the place of PyTorch's choice of a backend.
class Constant final : public c10::OperatorKernel {
 public:
  explicit Constant(const c10::OperatorHandle& op) : info_(op) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    // Every factory's schema ends in these four.
    const auto options = std::span(*stack).last(4);
    const auto device = options[2].toOptional<c10::Device>();
    const c10::DispatchKeySet keys(c10::computeDispatchKey(
        options[0].toOptional<c10::ScalarType>(), options[1].toOptional<c10::Layout>(), device));
    const bool pinned = options[3].toOptional<bool>().value_or(false);
    if (device && !pinned && keys.has(c10::DispatchKey::Dense) && is_in_forward()) {
      run_boxed_call(info_, keys, *stack);
    } else {
      op.redispatchBoxed(keys, stack);
    }
  }

 private:
  static bool is_in_forward() {
    using checkpoint_tensor::Runtime;
    if (!checkpoint_tensor::is_intercepting()) return false;
    const checkpoint_tensor::Lock lock;
    return std::ranges::any_of(Runtime::all(), &Runtime::is_in_forward);
  }

  OperatorInfo info_;
};

c10::RegistrationHandleRAII take_over_constant(const char* name) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  const checkpoint_tensor::Silence silence;  // PyTorch warns of any kernel that replaces another.
  return c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), c10::DispatchKey::BackendSelect,
      c10::KernelFunction::makeFromBoxedKernel(
          c10::BoxedKernel::makeFromFunctor(std::make_unique<Constant>(op))),
      std::nullopt, nullptr, "torch_dtr");
}

}  // namespace

void intercept_constants() {
  [[gnu::used]] static const auto* const kRegistrations =
      new std::array{take_over_constant("aten::zeros"), take_over_constant("aten::ones"),
                     take_over_constant("aten::full")};
}

}  // namespace dtr::overloads
