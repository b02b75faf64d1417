#include "runtime/calls/gradients.h"

#include "runtime/history/dependents.h"
#include "runtime/scope/autograd_clock.h"
#include "runtime/scope/modules.h"

namespace dtr::runtime {
namespace {

using Phase = StepTracker::Phase;

// Unlike the forward pass of a custom function and inference mode, which also stop forward AD.
bool in_no_grad_block() {
  const auto& state = c10::AutogradState::get_tls_state();
  return !state.get_grad_mode() && state.get_fw_grad_mode();
}

}  // namespace

bool Gradients::does_follow(const Call& call, const Circumstances& at) const {
  if (at.position.in_backward) return !c10::GradMode::is_enabled();
  if (steps_.phase() != Phase::kAfterBackward || scopes_.governing()->manual) {
    return false;
  }
  const auto is_marked = [&](const Argument& a) { return marked_.contains(a.storage()); };
  // A product with something unmarked is a layer of a model that runs without a graph, such as a
  // teacher on an adversarial input.
  if (call.info.is_heavy()) {
    return std::ranges::all_of(call.tensors, is_marked);
  }
  return call.tensors.any(is_marked);
}

void Gradients::mark(c10::StorageImpl& result, const Circumstances& at) {
  if (std::cmp_less(result.nbytes(), at.min_bytes)) return;
  marked_.insert(result);
}

// In a backward pass, what a call writes is a gradient that accumulates. After that pass, a written
// checkpoint tensor is optimizer state. A written plain tensor may be a weight, and is not marked.
void Gradients::mark_writes(const Call& call, const Circumstances& at) {
  for (const Argument& argument : call.tensors) {
    if (!argument.written || argument.storage() == nullptr) continue;
    if (at.position.in_backward ? !argument.impl().requires_grad() : argument.is_recomputable()) {
      mark(*argument.storage(), at);
    }
  }
}

// Whether the call copies a weight outside any model, as when an average or a hand-written
// optimizer's state is made. A recorded copy would have to stay in memory from the next update on.
bool Gradients::copies_model_state(const Call& call) const {
  return scopes_.settings().offloading.covers_models && !steps_.has_graph() &&
         (call.info.has(Quirk::kCopies) || call.info.has(Quirk::kShapeOnly)) &&
         !call.tensors.empty() && call.tensors.front().is_offloadable() &&
         this_threads_module().label.empty();
}

bool Gradients::is_update(const Call& call, const Circumstances& at) const {
  if (steps_.phase() == Phase::kUpdate || copies_model_state(call)) return true;
  if (!call.info.may_write && !at.stream) return false;
  if (!in_no_grad_block()) return false;
  // An accelerator's optimizers work on lists, where a recipe would copy each small tensor.
  if (at.stream && call.info.has(Quirk::kWorksOnLists)) return true;
  // A weight that was made under the budget.
  return call.tensors.any([](const Argument& a) {
    return a.written && a.tracked() != nullptr && a.impl().requires_grad();
  });
}

void Gradients::note_waiting(CheckpointStorage& result) {
  if (waiting_.empty()) {
    call_if_backward_succeeds([this] {
      const locking::Lock lock;
      keep_waiting();
    });
  }
  waiting_.push_back(checkpoint_tensor::weak_reference_to(result));
}

bool Gradients::reads_waiting(const Call& call) const {
  return std::ranges::any_of(waiting_, [&](const auto& result) {
    return call.tensors.any(
        [&](const Argument& a) { return a.storage() == result._unsafe_get_target(); });
  });
}

void Gradients::keep_waiting() {
  std::vector<engine::Value*> values;
  for (const auto& result : std::exchange(waiting_, {})) {
    engine::Value* value = result.expired() ? nullptr : result._unsafe_get_target()->value.load();
    if (value != nullptr && value->producer != nullptr) values.push_back(value);
  }
  storages_.keep_all(values, Verdict::kGradient);
}

void Gradients::keep_recorded() {
  if (!std::exchange(has_recorded_any_, false)) return;
  waiting_.clear();  // A backward pass that has failed may have left some.
  std::vector<engine::Value*> gradients;
  for (engine::Value* value : engine_.values()) {
    const CheckpointStorage* storage =
        value->is_live() && value->producer != nullptr ? Slot::of(*value).storage() : nullptr;
    if (storage != nullptr && storage->gradient_depth > 0) gradients.push_back(value);
  }
  sort_oldest_first(gradients);
  try {
    storages_.keep_all(gradients, Verdict::kGradient);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // This call may have nothing to do with them. The error recurs if one is used.
  }
}

}  // namespace dtr::runtime
