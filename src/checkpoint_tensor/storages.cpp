// Runtime: how storages leave the engine, and what happens before a plain one is written.
#include <c10/util/ScopeExit.h>

#include "checkpoint_tensor/lock.h"
#include "checkpoint_tensor/runtime.h"
#include "checkpoint_tensor/slot.h"

namespace dtr::checkpoint_tensor {

void Runtime::on_storage_released(CheckpointStorage& storage) {
  Lock lock;
  engine::Value* value = storage.value.exchange(nullptr);
  if (value == nullptr) return;
  Slot::of(*value).take_buffer_and_detach();
  lock.when_at_rest([this, value] {
    untracked_.report();
    engine_.release(*value);
    stop_if_idle();
  });
}

// Makes the value resident, in a place where it may stay.
void Runtime::prepare_to_leave(engine::Value& value) {
  untracked_.report();
  if (value.resident && !placer_) return;
  const auto resume = c10::make_scope_exit([&] { untracked_.skip(); });
  engine_.restore(value);
  if (placer_) placer_->pack_low(value);
}

void Runtime::keep(CheckpointStorage& storage) {
  engine::Value* value = storage.value;
  if (value == nullptr) return;
  const Bytes bytes = value->bytes;
  prepare_to_leave(*value);
  engine_.keep(*value);
  untracked_.note_tracked(-bytes);
  storage.value = nullptr;
  held_.adopt(*value, c10::Storage(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage)));
  engine_.release(*value);
}

void Runtime::hand_over(CheckpointStorage& storage) {
  engine::Value* value = storage.value;
  if (value == nullptr) return;
  const Bytes bytes = value->bytes;
  prepare_to_leave(*value);
  device_.await_own_uses(Slot::of(*value).buffer().get(), /*writes=*/true);
  storage.value = nullptr;
  Slot::of(*value).detach();
  engine_.hand_over(*value);
  untracked_.note_tracked(-bytes);
}

bool Runtime::evict(CheckpointStorage& storage) {
  if (storage.value == nullptr || device_.is_capturing()) return false;
  untracked_.report();
  return engine_.evict(*storage.value);
}

std::int64_t Runtime::evict_all() {
  if (engine_.evictable().empty() || device_.is_capturing()) return 0;
  untracked_.report();
  const std::vector<engine::Value*> values(engine_.evictable().begin(), engine_.evictable().end());
  return std::count_if(values.begin(), values.end(),
                       [&](engine::Value* value) { return value->live && engine_.evict(*value); });
}

void Runtime::keep_all(const std::vector<engine::Value*>& values) {
  // Releases are put off while we hold the lock, so the values outlive this loop.
  for (engine::Value* value : values) {
    // First, as our own reference to the storage would forbid moving it.
    if (placer_ && Slot::of(*value).lock_storage()) prepare_to_leave(*value);
    if (const auto storage = Slot::of(*value).lock_storage()) keep(*storage);
  }
}

void Runtime::trim_history(HistoryTrimmer::Moment moment) {
  std::vector<engine::Value*> values = trimmer_.find(moment);
  if (values.empty() || device_.is_capturing()) return;
  try {
    keep_all(values);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // Trimming is optional. The values are as they were, and an error recurs if one is used.
  }
}

void Runtime::before_write(std::span<c10::StorageImpl* const> storages) {
  const Lock lock;
  for (c10::StorageImpl* storage : storages) {
    if (auto* ours = CheckpointStorage::managed(storage)) ours->runtime.hand_over(*ours);
  }
  for (Runtime* runtime : all()) runtime->protect(storages);
}

// Either copies the old bytes, or keeps what was computed from them, whichever takes less memory.
// All copies count, since an optimizer that writes one small weight goes on to write them all.
// Near a tie keeping wins, because replays need room too.
void Runtime::protect(std::span<c10::StorageImpl* const> storages) {
  std::vector<engine::Value*> written;
  Bytes bytes = held_.copied_bytes();
  for (const c10::StorageImpl* storage : storages) {
    if (engine::Value* value = held_.find(storage)) {
      written.push_back(value);
      bytes += static_cast<Bytes>(storage->nbytes());
    }
  }
  if (written.empty()) return;
  // A copy that is captured in a graph would not be made now.
  if (bytes > engine_.recomputable_bytes() / 3 * 2 || device_.is_capturing()) {
    keep_all(nearest_live_dependents(std::move(written)));
  }
  for (const c10::StorageImpl* storage : storages) {
    if (engine::Value* value = held_.find(storage)) {
      held_.copy(*value, {0, static_cast<Bytes>(storage->nbytes())});
    }
  }
}

}  // namespace dtr::checkpoint_tensor
