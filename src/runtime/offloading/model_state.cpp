#include "runtime/offloading/model_state.h"

#include "runtime/offloading/mapped_files.h"
#include "runtime/scope/autograd_clock.h"

namespace dtr::runtime {

namespace {

void mark_as_state(CheckpointStorage& storage, bool is_gradient) {
  storage.becomes_offloadable = CheckpointStorage::Offloadable::kAfterLoans;
  storage.offloading_thread = std::this_thread::get_id();
  storage.is_offloaded_gradient = is_gradient;
}

}  // namespace

void ModelState::begin_step() {
  joined_sizes_.clear();
  if (std::exchange(has_new_leaves_, false)) offloadables_.convert_all_allowed();
}

// Gradients are new in each step, so their reads are foreseen less well than those of weights, and
// a step is quicker if they stay. Under offload_model, fitting matters more, so only few may stay.
void ModelState::decide_on_gradients(const Offloadables::Trained& trained) {
  constexpr Bytes kTensorsInAnUpdate = 6;  // For one weight, with its state and temporaries.
  const Settings& settings = scopes_.settings();
  if (trained.bytes == 0 || std::exchange(decided_for_, trained.bytes) == trained.bytes) return;
  const Bytes room = settings.minimal ? 0 : limiter_.find_room();
  const Bytes share = settings.offloading.covers_models ? room / 16 : room / 3 * 2;
  gradients_leave_ =
      room == engine::kNoLimit ||
      trained.bytes > std::min(share, room - kTensorsInAnUpdate * trained.largest_bytes);
}

void ModelState::begin_backward() {
  Offloadables::Trained trained = offloadables_.survey_trained();
  decide_on_gradients(trained);
  trained_sizes_ = std::move(trained.sizes);
  if (!trained_sizes_.empty()) trained_sizes_.insert(joined_sizes_.begin(), joined_sizes_.end());
}

// State that cannot be offloaded may be about to be made, and to need the gradients' room.
void ModelState::begin_update() {
  if (gradients_leave_ || !expects_optimizer_state || decided_for_ == 0)
    offloadables_.convert_gradients();
  forget_decision();
}

bool ModelState::is_making_state() const {
  return expects_optimizer_state && steps_.phase() == StepTracker::Phase::kUpdate &&
         engine_.link().is_open();
}

bool ModelState::applies_to(const Call& call, Verdict verdict) const {
  if (!engine_.link().is_open() || call.info.outlasts_its_call()) return false;
  if (verdict == Verdict::kGradient) return gradients_leave_ && !trained_sizes_.empty();
  return verdict == Verdict::kUpdate &&
         (is_making_state() || scopes_.settings().offloading.covers_models);
}

void ModelState::convert(const Call& call, const Circumstances& at, Verdict verdict,
                         NewResults& found, std::span<c10::IValue> results) {
  const bool is_state =
      verdict == Verdict::kUpdate &&
      (makes_optimizer_state(call) || (call.info.has(Quirk::kCasts) && !is_making_state()));
  for (NewResult& result : found.trackable) {
    if (!is_state && trained_sizes_.count(result.impl->numel()) == 0) continue;
    // The result holds the storage, and a further reference would look like a stranger's.
    CheckpointStorage& storage = *make_checkpoint_tensor(result, results, storages_).get();
    result.storage = &storage;
    mark_as_state(storage, /*is_gradient=*/verdict == Verdict::kGradient);
    convert_once_settled(storage, call, at);
  }
}

void ModelState::expect_gradient(const Call& call, CheckpointStorage& storage,
                                 std::int64_t elements) {
  if (applies_to(call, Verdict::kGradient) && trained_sizes_.count(elements) != 0)
    mark_as_state(storage, /*is_gradient=*/true);
}

// A custom kernel may still be using the storage on a stream of its own. Its node of the backward
// pass must join that stream before it returns, as autograd then goes on with the results.
void ModelState::convert_once_settled(CheckpointStorage& storage, const Call& call,
                                      const Circumstances& at) {
  if (!at.stream || call.info.trusted || !at.position.in_backward)
    return offloadables_.convert(storage);
  unsettled_.push_back(checkpoint_tensor::weak_reference_to(storage));
  unsettled_node_ = identify_running_node();
}

void ModelState::convert_settled() {
  if (identify_running_node() == unsettled_node_) return;
  offloadables_.convert_living(std::exchange(unsettled_, {}));
}

void ModelState::convert_soon(CheckpointStorage& storage) {
  if (engine_.link().is_open())
    to_convert_.push_back(checkpoint_tensor::weak_reference_to(storage));
}

void ModelState::after_call(const Call& call, const Circumstances& at) {
  if (!engine_.link().is_open() || at.capturing) return;
  if (call.info.may_write || !call.info.trusted) end_loans_of(call, at);
  if (is_set(call) && allowed_.contains(call.tensors[0].impl()))
    offloadables_.on_new_data(call.tensors[0].impl());
  if (at.position.extends_graph) note_joined_weights(call);
  offloadables_.convert_new_data();
  if (!to_convert_.empty()) offloadables_.convert_living(std::exchange(to_convert_, {}));
  if (!scopes_.settings().offloading.covers_models) return;
  page_out_what_was_loaded(call, scopes_.settings());
  if (at.position.extends_graph) allow_trained_leaves(call);
}

// A custom kernel borrows the arguments that it takes a pointer to, and autograd borrows a gradient
// before it adds to it. Both are done with them when the call ends.
void ModelState::end_loans_of(const Call& call, const Circumstances& at) {
  for (const Argument& argument : call.tensors) {
    CheckpointStorage* storage = CheckpointStorage::guarded(argument.storage());
    if (storage == nullptr || storage->value != nullptr || &storage->owner != &storages_ ||
        storage->becomes_offloadable != CheckpointStorage::Offloadable::kAfterLoans) {
      continue;
    }
    if (call.info.outlasts_its_call()) {
      // A collective over a gradient may go on through the next forward pass, which ends loans.
      storage->is_taken = storage->is_taken || storage->is_offloaded_gradient;
    } else if (argument.was_lent ||
               (argument.written && at.position.in_backward && storage->is_offloaded_gradient)) {
      locking::catch_up();
      convert_once_settled(*storage, call, at);
    }
  }
}

// The gradients of weights that were joined, as by torch.cat, are slices of one larger result.
void ModelState::note_joined_weights(const Call& call) {
  std::int64_t size = 0;
  for (const Argument& argument : call.tensors) {
    const c10::TensorImpl& tensor = *argument.tensor().unsafeGetTensorImpl();
    if (!checkpoint_tensor::is_trained_leaf(argument.tensor()) ||
        tensor.has_symbolic_sizes_strides())
      return;
    size += tensor.numel_default();
  }
  if (call.tensors.size() > 1) joined_sizes_.insert(size);
}

// For weights that no module and no optimizer has named, and for C++.
void ModelState::allow_trained_leaves(const Call& call) {
  for (const Argument& argument : call.tensors) {
    const at::Tensor& tensor = argument.tensor();
    if (!checkpoint_tensor::is_trained_leaf(tensor)) continue;
    c10::TensorImpl* const leaf =
        (tensor.is_view() ? tensor._base() : tensor).unsafeGetTensorImpl();
    if (allowed_.contains(*leaf) || !is_worth_offloading(*leaf)) continue;
    allowed_.add({&leaf, 1});
    has_new_leaves_ = true;
  }
}

}  // namespace dtr::runtime
