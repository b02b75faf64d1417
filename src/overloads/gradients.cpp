#include "overloads/gradients.h"

#include "runtime/modules.h"
#include "runtime/origins.h"

namespace dtr::overloads {
namespace {

using Phase = runtime::StepTracker::Phase;

// Unlike the forward pass of a custom function and inference mode, which also stop forward AD.
bool in_no_grad_block() {
  const auto& state = c10::AutogradState::get_tls_state();
  return !state.get_grad_mode() && state.get_fw_grad_mode();
}

}  // namespace

bool follows_from_gradients(const Call& call, const Circumstances& circumstances) {
  runtime::Runtime& runtime = circumstances.runtime;
  if (circumstances.position.in_backward) return !c10::GradMode::is_enabled();
  if (runtime.steps().phase() != Phase::kAfterBackward || runtime.scopes().governing()->manual) {
    return false;
  }
  const auto is_marked = [&](const Argument& a) {
    return runtime.from_gradients().contains(a.storage());
  };
  // A product with something unmarked is a layer of a model that runs without a graph, such as a
  // teacher on an adversarial input.
  if (call.info.arithmetic != OperatorInfo::Arithmetic::kLittle) {
    return std::ranges::all_of(call.tensors, is_marked);
  }
  return call.tensors.any(is_marked);
}

void mark_as_from_gradients(c10::StorageImpl& result, const Circumstances& circumstances) {
  if (std::cmp_less(result.nbytes(), circumstances.runtime.limiter().min_bytes())) return;
  circumstances.runtime.from_gradients().insert(result);
}

// In a backward pass those are gradients that accumulate. After it, a checkpoint tensor is state
// that is about to turn plain, but a plain tensor may be a weight.
void mark_writes_as_from_gradients(const Call& call, const Circumstances& circumstances) {
  for (const Argument& argument : call.tensors) {
    if (!argument.written || argument.storage() == nullptr) continue;
    if (circumstances.position.in_backward ? !argument.impl().requires_grad()
                                           : argument.is_recomputable()) {
      mark_as_from_gradients(*argument.storage(), circumstances);
    }
  }
}

const c10::StorageImpl* weight_of_layer(const Call& call) {
  if (!c10::GradMode::is_enabled() || runtime::this_threads_module().label.empty()) return nullptr;
  for (const Argument& argument : call.tensors) {
    const runtime::Origin* origin = runtime::Origins::instance().find(argument.storage());
    if (!argument.written && origin != nullptr && origin->kind == runtime::Kind::kWeights) {
      return argument.storage();
    }
  }
  return nullptr;
}

bool is_update(const Call& call, const Circumstances& circumstances) {
  if (circumstances.runtime.steps().phase() == Phase::kUpdate) return true;
  if (!call.info.may_write && !circumstances.stream) return false;
  if (!in_no_grad_block()) return false;
  // An accelerator's optimizers work on lists, where a recipe would copy each small tensor.
  if (circumstances.stream && call.info.name.starts_with("aten::_foreach_")) return true;
  // A weight that was made under the budget.
  return call.tensors.any([](const Argument& a) {
    return a.written && a.tracked() != nullptr && a.impl().requires_grad();
  });
}

}  // namespace dtr::overloads
