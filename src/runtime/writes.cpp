#include "runtime/writes.h"

#include "checkpoint_tensor/exposure.h"
#include "locking/lock.h"
#include "runtime/runtime.h"
#include "runtime/suspension.h"

namespace dtr::runtime {
namespace {

// The held inputs among the storages.
std::vector<engine::Value*> find_held(checkpoint_tensor::HeldInputs& held, Storages storages) {
  std::vector<engine::Value*> values;
  for (const c10::StorageImpl* storage : storages) {
    if (const engine::Value* value = held.find(storage)) held.note_writer(*value);
    if (engine::Value* value = held.find_intact(storage)) values.push_back(value);
  }
  return values;
}

// Whether copying the old bytes takes less memory than keeping what was computed from them. All
// copies count, since an optimizer that writes one small weight goes on to write them all. Near a
// tie keeping wins, because replays need room too.
bool is_copying_better(Runtime& runtime, const std::vector<engine::Value*>& written) {
  // A copy that is captured in a graph would not be made now.
  if (runtime.device().is_capturing()) return false;
  Bytes bytes = 0;
  for (const engine::Value* value : written)
    bytes += checkpoint_tensor::HeldInputs::bytes_of(*value);
  return runtime.held().copied_bytes() + bytes <= runtime.engine().recomputable_bytes() / 3 * 2 &&
         runtime.limiter().make_room_for_copy(bytes);
}

void protect_history(Runtime& runtime, Storages storages) {
  checkpoint_tensor::HeldInputs& held = runtime.held();
  if (find_held(held, storages).empty()) return;
  // Keeping would repeat a replay that has stalled, and that might then write again.
  const bool may_replay = RunningKernel::await_replays(storages);
  if (may_replay && !is_copying_better(runtime, find_held(held, storages))) {
    runtime.storages().keep_all(nearest_live_dependents(find_held(held, storages)));
    RunningKernel::await_replays(storages);
  }
  for (const c10::StorageImpl* storage : storages) {
    if (engine::Value* value = held.find_intact(storage)) {
      held.copy(*value, {0, static_cast<Bytes>(storage->nbytes())});
    }
  }
}

}  // namespace

void before_write(Storages written) {
  const locking::Lock lock;
  c10::SmallVector<c10::StorageImpl*, 4> storages(written.begin(), written.end());
  for (c10::StorageImpl* storage : written) {
    c10::StorageImpl& whole = checkpoint_tensor::whole_storage_of(*storage);
    if (&whole != storage) storages.push_back(&whole);
  }
  for (c10::StorageImpl* storage : storages) {
    if (auto* ours = CheckpointStorage::tracked(storage))
      TrackedStorages::of(*ours).hand_over(*ours);
  }
  for (Runtime* runtime : Runtime::all()) protect_history(*runtime, storages);
}

void before_write_in_place(Runtime& runtime, Storages written) {
  const auto find_read = [&] {
    std::vector<engine::Value*> values;
    for (c10::StorageImpl* storage : written) {
      const CheckpointStorage* ours = CheckpointStorage::tracked(storage);
      if (ours != nullptr && !ours->value.load()->consumers.empty()) values.push_back(ours->value);
    }
    return values;
  };
  if (!find_read().empty() && RunningKernel::await_replays(written)) {
    runtime.storages().keep_all(nearest_live_dependents(find_read()));
  }
  c10::SmallVector<c10::StorageImpl*, 4> needed;
  for (c10::StorageImpl* storage : written) {
    const CheckpointStorage* ours = CheckpointStorage::tracked(storage);
    if (ours == nullptr || !ours->value.load()->consumers.empty()) needed.push_back(storage);
  }
  if (!needed.empty()) before_write(needed);
}

void before_outside_write(c10::StorageImpl& storage) {
  c10::StorageImpl* const written = &storage;
  const locking::Lock lock;
  // Listed as a kernel, it also spoils those that begin while the lock is free.
  RunningKernel writer(RunningKernel::Kind::kFirstRun);
  writer.add(written, /*written=*/true);
  note_writes_since_gathers({&written, 1});
  before_write({&written, 1});
}

}  // namespace dtr::runtime
