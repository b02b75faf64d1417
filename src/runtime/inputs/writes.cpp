#include "runtime/inputs/writes.h"

#include "checkpoint_tensor/exposure.h"
#include "runtime/history/dependents.h"

namespace dtr::runtime {

void InputGuard::hand_over(c10::StorageImpl& written) {
  CheckpointStorage* ours = CheckpointStorage::tracked(&written);
  if (ours != nullptr && &ours->owner == &storages_) storages_.hand_over(*ours);
}

// The held inputs among the storages.
std::vector<engine::Value*> InputGuard::find_held(Storages storages) {
  std::vector<engine::Value*> values;
  for (const c10::StorageImpl* storage : storages) {
    if (const engine::Value* value = held_.find(storage)) held_.note_writer(*value);
    if (engine::Value* value = held_.find_intact(storage)) values.push_back(value);
  }
  return values;
}

// Whether copying the old bytes takes less memory than keeping what was computed from them. All
// copies count, since an optimizer that writes one small weight goes on to write them all. Near a
// tie keeping wins, because replays need room too.
bool InputGuard::is_copying_better(const std::vector<engine::Value*>& written) {
  // A copy that is captured in a graph would not be made now.
  if (device_.is_capturing()) return false;
  Bytes bytes = 0;
  for (const engine::Value* value : written) bytes += HeldInputs::bytes_of(*value);
  return held_.copied_bytes() + bytes <= engine_.residency().recomputable_bytes() / 3 * 2 &&
         limiter_.make_room_for_copy(bytes);
}

// The result of a split product may be far larger than the device, as when a loop still holds its
// logits during the update. So it stays evicted: its narrow input is kept, and its weight is
// copied.
void InputGuard::keep_sources_of_split_results(
    c10::function_ref<std::vector<engine::Value*>()> find_written) {
  if (engine_.counters().split_ops == 0) return;
  std::vector<engine::Value::Handle> sources;
  for (engine::Value* dependent : nearest_live_dependents(find_written())) {
    for (const engine::Value* source : engine_.tiling().find_sources_if_split(*dependent)) {
      if (source->producer != nullptr) sources.push_back(source->handle());
    }
  }
  for (const engine::Value::Handle handle : sources) {
    engine::Value* source = engine_.graph().find(handle);
    if (source == nullptr || source->producer == nullptr) continue;
    source->is_live() ? storages_.keep_all({source}, Verdict::kOutlivedWeight)
                      : storages_.keep_dead(*source);
  }
}

std::vector<engine::Value*> InputGuard::find_dependents_to_keep(
    std::vector<engine::Value*> written) const {
  std::vector<engine::Value*> dependents = nearest_live_dependents(std::move(written));
  if (engine_.counters().split_ops == 0) return dependents;
  std::erase_if(dependents, [&](engine::Value* dependent) {
    return !engine_.tiling().find_sources_if_split(*dependent).empty();
  });
  return dependents;
}

void InputGuard::protect_history(Storages storages, Verdict reason) {
  if (!find_held(storages).empty()) copy_or_keep(storages, reason);
  for (const c10::StorageImpl* storage : storages) checks_.before_write(*storage);
}

void InputGuard::copy_or_keep(Storages storages, Verdict reason) {
  // Keeping would repeat a replay that has stalled, and that might then write again.
  const bool may_replay = kernels_.await_replays(storages);
  if (may_replay) keep_sources_of_split_results([&] { return find_held(storages); });
  if (may_replay && !is_copying_better(find_held(storages))) {
    storages_.keep_all(find_dependents_to_keep(find_held(storages)), reason);
    kernels_.await_replays(storages);
  }
  for (const c10::StorageImpl* storage : storages) {
    if (engine::Value* value = held_.find_intact(storage)) {
      held_.copy(*value, {0, static_cast<Bytes>(storage->nbytes())});
    }
  }
  kernels_.await_replays(storages);  // One may have begun while room was made for a copy.
}

c10::SmallVector<c10::StorageImpl*, 4> InputGuard::free_from_history(Storages constants) {
  const auto find_read = [&] {
    std::vector<engine::Value*> values;
    for (c10::StorageImpl* storage : constants) {
      const CheckpointStorage* ours = CheckpointStorage::tracked(storage);
      if (ours != nullptr && !ours->value.load()->consumers.empty()) values.push_back(ours->value);
    }
    return values;
  };
  if (!find_read().empty() && kernels_.await_replays(constants)) {
    keep_sources_of_split_results(find_read);
    storages_.keep_all(find_dependents_to_keep(find_read()), Verdict::kOutlivedWeight);
  }
  c10::SmallVector<c10::StorageImpl*, 4> needed;
  for (c10::StorageImpl* storage : constants) {
    const CheckpointStorage* ours = CheckpointStorage::tracked(storage);
    if (ours == nullptr || !ours->value.load()->consumers.empty()) needed.push_back(storage);
  }
  return needed;
}

void Writes::before_write(Storages written, Verdict reason) {
  if (written.empty()) return;
  c10::SmallVector<c10::StorageImpl*, 4> storages;
  for (c10::StorageImpl* storage : written) {
    storages.push_back(storage);
    c10::StorageImpl& whole = checkpoint_tensor::whole_storage_of(*storage);
    if (&whole != storage) storages.push_back(&whole);
  }
  for (InputGuard* guard : guards_) {
    for (c10::StorageImpl* storage : storages) guard->hand_over(*storage);
  }
  for (InputGuard* guard : guards_) guard->protect_history(storages, reason);
}

void Writes::before_outside_write(c10::StorageImpl& storage, Verdict reason) {
  const std::array written{&storage};
  // Listed as a kernel, the write also spoils those that begin while the lock is free.
  RunningKernel writer(kernels_, RunningKernels::Kind::kFirstRun);
  writer.add(&storage, /*written=*/true);
  note_written(written);
  before_write(written, reason);
}

void Writes::after_unseen_write(c10::StorageImpl& storage) {
  for (InputGuard* guard : guards_) guard->note_lost(storage);
  before_outside_write(storage);
}

void Writes::note_written(Storages storages) {
  if (unwritten_.empty()) return;
  for (const c10::StorageImpl* storage : storages) unwritten_.erase(storage);
}

}  // namespace dtr::runtime
