// Call: how gradients and what optimizers do with them stay out of the history.
//
// Note [What follows from gradients]
// Gradients stay plain tensors, which is what optimizers and DDP expect. An optimizer's state lives
// for all steps, and as a checkpoint tensor would keep each step's gradients alive. Optimizers are
// written in many ways, in place or not, with no_grad or with .data. So we mark the storages that a
// backward pass makes, and until autograd's graph grows again record nothing that reads a marked
// one, and mark what it makes too.
#include "overloads/call.h"

namespace dtr::overloads {
namespace {

// Unlike the forward pass of a custom function and inference mode, which also stop forward AD.
bool in_no_grad_block() {
  const auto& state = c10::AutogradState::get_tls_state();
  return !state.get_grad_mode() && state.get_fw_grad_mode();
}

}  // namespace

bool Call::follows_from_gradients() const {
  if (phase_.backward_task >= 0) return !c10::GradMode::is_enabled();
  if (!runtime_->is_after_backward() || runtime_->scopes().governing()->manual) return false;
  const auto is_marked = [&](const Argument& a) {
    return runtime_->from_gradients().contains(a.storage());
  };
  // A product with something unmarked is a layer of a model that runs without a graph, such as a
  // teacher on an adversarial input.
  if (info_.arithmetic != OperatorInfo::Arithmetic::kLittle)
    return std::ranges::all_of(tensors_, is_marked);
  return tensors_.any(is_marked);
}

void Call::mark_as_from_gradients(c10::StorageImpl& storage) {
  if (std::cmp_less(storage.nbytes(), runtime_->settings().min_bytes)) return;
  runtime_->from_gradients().insert(storage);
}

// In a backward pass those are gradients that accumulate. After it, a checkpoint tensor is state
// that is about to turn plain, but a plain tensor may be a weight.
void Call::mark_writes_as_from_gradients() {
  for (const Argument& argument : tensors_) {
    if (!argument.written || argument.storage() == nullptr) continue;
    if (phase_.backward_task >= 0 ? !argument.impl().requires_grad()
                                  : argument.managed() != nullptr) {
      mark_as_from_gradients(*argument.storage());
    }
  }
}

// What an optimizer does, also where its gradients are from before the budget.
bool Call::is_state_update() const {
  if (!in_no_grad_block()) return false;
  if (info_.has(kShapeOnly)) return true;
  // An accelerator's optimizers work on lists, where a record would copy each small tensor.
  if (stream_ && info_.name.starts_with("aten::_foreach_")) return true;
  if (!tensors_.any([](const Argument& a) { return a.written && a.managed() != nullptr; })) {
    return false;
  }
  return tensors_.any([&](const Argument& argument) {
    return argument.managed() != nullptr
               ? argument.written && argument.impl().requires_grad()
               : argument.storage_bytes() >= runtime_->settings().min_bytes;
  });
}

}  // namespace dtr::overloads
