#include "runtime/calls/finisher.h"

#include "runtime/calls/accelerated.h"
#include "runtime/scope/modules.h"

namespace dtr::runtime {

engine::Nanos Finisher::finish(OpenCall& open, LockedInputs& inputs, Recording* recording,
                               FirstRun& run) {
  const Call& call = open.call;
  wrap_aliases(run.results);
  const bool is_born_evicted = inputs.way() == engine::Way::kBornEvicted;
  const bool may_track = recording != nullptr || offloaded_.applies_to(call, open.verdict) ||
                         state_.applies_to(call, open.verdict);
  NewResults found = find_new_results(open, run.results, may_track, is_born_evicted);
  if (open.at.capturing) note_graph_writes(call, run.results, device_);
  limiter_.count_overshoot();
  if (recording != nullptr && is_born_evicted) {
    recording->take_fingerprints(std::nullopt);
  } else if (recording != nullptr) {
    open.verdict = open.running.is_spoiled() ? Verdict::kConcurrentWrite
                   : run.fell_back           ? Verdict::kFellBack
                                             : recording->review(found);
    // The review's allocations may have let a writer in, before the fingerprints were taken.
    if (open.running.is_spoiled()) open.verdict = Verdict::kConcurrentWrite;
  }
  for (const NewResult& result : found.others) {
    const bool is_small =
        recording != nullptr ? result.bytes < open.at.min_bytes : open.verdict == Verdict::kSmall;
    if (is_small) limiter_.count_small_results(result.bytes);
  }

  describe(open, inputs, found, run);
  const engine::Nanos cost = info_.cost;
  if (recording != nullptr && open.is_recorded()) {
    recording->complete(found, run.results, info_, inputs.way());
    inputs.on_call_ended();
    if (open.rows.waits) note_waiting(open.call, run.results.front().toTensor());
    recording->copy_exposed_inputs();
  } else {
    ledger_.end_call(inputs.values(), {}, info_, {}, nullptr, inputs.way() == engine::Way::kWhole);
    inputs.on_call_ended();
    leave_unrecorded(open, found, run.results);
  }
  attribution_.note_results(call, open.at, found, open.verdict, recording != nullptr);
  return cost;
}

// Lists the results that have new storages, has the device count those, and marks them if they
// follow from gradients.
NewResults Finisher::find_new_results(const OpenCall& open, std::span<const c10::IValue> results,
                                      bool may_track, bool are_born_evicted) {
  using checkpoint_tensor::holders;
  const Call& call = open.call;
  NewResults found;
  if (!call.info.returns_new_tensors) return found;
  int index = -1;
  replay::for_each_tensor(results, [&](const at::Tensor& result, replay::Place place) {
    ++index;
    c10::TensorImpl& impl = *result.unsafeGetTensorImpl();
    c10::StorageImpl* storage = checkpoint_tensor::peek_storage(impl);
    if (storage == nullptr || storage->device() != open.at.device ||
        impl.has_symbolic_sizes_strides())
      return;
    // Some operators return an argument's storage without saying so.
    if (holders(*storage) > 1 || holders(impl) > 1) {
      if (call.tensors.any([&](const Argument& a) { return a.storage() == storage; })) return;
    }
    if (!are_born_evicted) limiter_.notice(*storage, call.info.name);
    if (open.at.follows_from_gradients) gradients_.mark(*storage, open.at);
    const auto bytes = static_cast<Bytes>(storage->nbytes());
    const bool is_trackable =
        may_track && bytes >= (are_born_evicted ? 1 : open.at.min_bytes) && can_be_tracked(impl);
    const std::int64_t rows =
        call.info.has(Quirk::kMatrixProductWork) && impl.dim() == 2 ? impl.size(0) : 0;
    (is_trackable ? found.trackable : found.others)
        .push_back({&impl, place, index, storage, bytes, rows});
    found.bytes += bytes;
    if (is_trackable) found.trackable_bytes += bytes;
  });
  return found;
}

void Finisher::describe(const OpenCall& open, const LockedInputs& inputs, const NewResults& found,
                        FirstRun& run) {
  info_.name = open.call.info.name;
  info_.signature = open.at.signature;
  info_.cost = costs_.learn(open.call, open.at, run, found.bytes);
  info_.module = this_threads_module().label;
  info_.replay_scratch = 0;
  info_.rows = inputs.by_rows() != nullptr ? inputs.by_rows()->rows : engine::RowInfo();
  info_.split = open.split;
  if (info_.rows.is_split()) costs_.count_split_call(info_.module);
  info_.untracked_results = found.bytes;
  if (ledger_.is_traced()) open.call.tensors.list_plain(info_.constant_positions);
}

// See Note [Riders].
void Finisher::note_waiting(const Call& call, const at::Tensor& result) {
  CheckpointStorage* storage = CheckpointStorage::tracked(checkpoint_tensor::peek_storage(result));
  if (storage == nullptr) return;
  gradients_.note_waiting(*storage);
  state_.expect_gradient(call, *storage, result.numel());
}

void Finisher::leave_unrecorded(OpenCall& open, NewResults& found, std::span<c10::IValue> results) {
  if (open.call.info.may_write) attribution_.note_writes(open.call, open.verdict);
  if (state_.applies_to(open.call, open.verdict)) {
    state_.convert(open.call, open.at, open.verdict, found, results);
    if (!open.at.follows_from_gradients) return;
    for (const NewResult& result : found.trackable) gradients_.mark(*result.storage, open.at);
    return;
  }
  if (offloaded_.applies_to(open.call, open.verdict)) {
    open.running.end();
    return offloaded_.convert(open.call, open.at, found, results);
  }
  offloaded_.note_unconverted(open.call, found);
  if (blocks_ == nullptr) return;
  // These were placed as if they would be movable; see Note [A full card].
  for (const NewResult& result : found.trackable)
    blocks_->pack_low(result.storage->_mutable_data_ptr_no_checks(), result.bytes);
}

}  // namespace dtr::runtime
