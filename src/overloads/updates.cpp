// Call: how gradients and what optimizers do with them stay out of the history.
//
// Note [What follows from gradients]
// Gradients stay plain tensors, which is what optimizers and DDP expect. An optimizer's state lives
// for all steps, and as a checkpoint tensor would keep each step's gradients alive. Optimizers are
// written in many ways, in place or not, with no_grad or with .data. So we mark the storages that a
// backward pass makes, and until the next forward pass record nothing that reads a marked one, and
// mark what it makes too.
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
  const auto& mode = c10::AutogradState::get_tls_state();
  if (phase_.backward_task >= 0) return !mode.get_grad_mode();
  // The next forward pass may begin with a custom function, or with a write in place.
  if (!runtime_->is_after_backward() || !mode.get_fw_grad_mode()) return false;
  if (mode.get_grad_mode() &&
      tensors_.any([](const Argument& a) { return a.impl().requires_grad(); })) {
    return false;
  }
  if (runtime_->scopes().governing()->manual) return false;
  return tensors_.any(
      [&](const Argument& a) { return runtime_->from_gradients().contains(a.storage()); });
}

void Call::mark_as_from_gradients(c10::StorageImpl& storage) {
  if (std::cmp_less(storage.nbytes(), runtime_->settings().min_bytes)) return;
  runtime_->from_gradients().insert(storage);
}

// Not weights, so that a forward pass under no_grad is recorded like any other.
void Call::mark_writes_as_from_gradients() {
  for (const Argument& argument : tensors_) {
    if (argument.written && argument.storage() != nullptr && !argument.impl().requires_grad()) {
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
