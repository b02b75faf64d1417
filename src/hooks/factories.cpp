#include "hooks/factories.h"

#include "checkpoint_tensor/kernel_scope.h"
#include "overloads/call.h"
#include "replay/silence.h"

namespace dtr::hooks {
namespace {

// Takes the place of PyTorch's choice of a backend.
class Factory final : public c10::OperatorKernel {
 public:
  explicit Factory(const c10::OperatorHandle& op) : info_(op) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    // Every factory's schema ends in these four.
    const auto options = std::span(*stack).last(4);
    const auto device = options[2].toOptional<c10::Device>();
    const c10::DispatchKeySet keys(c10::computeDispatchKey(
        options[0].toOptional<c10::ScalarType>(), options[1].toOptional<c10::Layout>(), device));
    const bool pinned = options[3].toOptional<bool>().value_or(false);
    if (device && !pinned && keys.has(c10::DispatchKey::Dense) && is_in_forward()) {
      overloads::run_boxed_call(info_, keys, *stack);
    } else {
      op.redispatchBoxed(keys, stack);
    }
  }

 private:
  static bool is_in_forward() {
    using runtime::Runtime;
    if (!checkpoint_tensor::is_intercepting()) return false;
    const locking::Lock lock;
    return std::ranges::any_of(Runtime::all(), [](Runtime* runtime) {
      return runtime->scopes().any_open() &&
             runtime->steps().phase() == runtime::StepTracker::Phase::kForward;
    });
  }

  overloads::OperatorInfo info_;
};

c10::RegistrationHandleRAII take_over_factory(const char* name) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  const replay::Silence silence;  // PyTorch warns of any kernel that replaces another.
  return c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), c10::DispatchKey::BackendSelect,
      c10::KernelFunction::makeFromBoxedKernel(
          c10::BoxedKernel::makeFromFunctor(std::make_unique<Factory>(op))),
      std::nullopt, nullptr, "torch_dtr");
}

}  // namespace

void hook_factories(std::vector<c10::RegistrationHandleRAII>& registrations) {
  for (const char* name : {"aten::zeros", "aten::ones", "aten::full"}) {
    registrations.push_back(take_over_factory(name));
  }
}

}  // namespace dtr::hooks
