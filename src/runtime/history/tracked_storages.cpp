#include "runtime/history/tracked_storages.h"

#include <c10/util/ScopeExit.h>

#include "checkpoint_tensor/checkpoint_tensor_impl.h"

namespace dtr::runtime {

void TrackedStorages::on_released(const locking::LockProof& /*lock*/, CheckpointStorage& storage) {
  engine::Value* value = storage.value.exchange(nullptr);
  if (value == nullptr) return;
  Slot::of(*value).take_buffer_and_detach();
  locking::when_at_rest([this, value] {
    ledger_.release(*value);
    engine_.transfers().free_dead_values();
    listener_.after_release();
  });
}

// Returns the storage's value once it is resident and nothing else uses its buffer. Each step may
// free the lock, so all is checked again after it. Null if another thread has made it plain.
engine::Value* TrackedStorages::bring_to_rest(CheckpointStorage& storage, bool will_be_written) {
  const std::array<c10::StorageImpl*, 1> written{&storage};
  bool has_its_last_place = false;
  while (engine::Value* value = storage.value) {
    if (!value->is_resident()) {
      ledger_.off_the_record([&] { engine_.restore(*value); });
    } else if (will_be_written && kernels_.is_replay_reading(written)) {
      kernels_.await_replays(written);
    } else if (engine_.transfers().await_store(*value)) {
      if (std::exchange(has_its_last_place, true)) return value;
      listener_.before_turning_plain(*value);
    }
  }
  return nullptr;
}

void TrackedStorages::keep(CheckpointStorage& storage, Verdict reason) {
  if (engine::Value* value = bring_to_rest(storage, /*will_be_written=*/false))
    keep_in_place(*value, reason);
}

void TrackedStorages::hand_over(CheckpointStorage& storage, Verdict reason) {
  if (engine::Value* value = storage.value; value != nullptr && !device_.is_capturing()) {
    ledger_.off_the_record([&] { engine_.restore_as_planned(*value); });
  }
  engine::Value* value = bring_to_rest(storage, /*will_be_written=*/true);
  if (value == nullptr) return;
  device_.await_own_uses(Slot::of(*value).buffer().get(), /*writes=*/true);
  hand_over_in_place(*value, reason);
}

void TrackedStorages::keep_all(const std::vector<engine::Value*>& values, Verdict reason) {
  // The values may be gone after a replay, so we go by their storages.
  std::vector<c10::weak_intrusive_ptr<CheckpointStorage>> storages;
  for (const engine::Value* value : values) {
    if (const auto& storage = Slot::of(*value).weak_storage()) storages.push_back(*storage);
  }
  for (const auto& weak : storages) {
    const checkpoint_tensor::CountedReference reference(weak);
    CheckpointStorage* const storage = reference.get();
    if (storage == nullptr) continue;
    const engine::Value* value = storage->value;
    if (value == nullptr || (value->needs_replay() && held_.is_blocked(*value->producer))) continue;
    keep(*storage, reason);
  }
}

void TrackedStorages::keep_dead(engine::Value& value) {
  engine::Residency& residency = engine_.residency();
  residency.lock(value);
  const auto unlock = c10::make_scope_exit([&] { residency.unlock(value); });
  while (!value.is_external() && !(value.is_resident() && engine_.transfers().await_store(value)))
    ledger_.off_the_record([&] { engine_.restore(value); });
  if (value.is_external()) return;  // Another thread has been quicker.
  c10::Storage storage(c10::Storage::use_byte_size_t(), value.bytes,
                       std::move(Slot::of(value).buffer()), c10::GetAllocator(device_.id().type()),
                       /*resizable=*/true);
  engine_.keep_dead(value);
  held_.hold_kept(value, std::move(storage));
}

void TrackedStorages::keep_in_place(engine::Value& value, Verdict reason) {
  // What was computed from it must not read the bytes that a running kernel is writing.
  if (value.is_being_overwritten() && !value.consumers.empty())
    return hand_over_in_place(value, reason);
  auto storage = Slot::of(value).lock_storage();
  if (!storage) return;  // Another thread is dropping it.
  listener_.on_turning_plain(*storage, value, reason);
  stop_resisting_accumulation(*storage);
  ledger_.keep(value);
  storage->value = nullptr;
  held_.hold_kept(value, c10::Storage(std::move(storage)));
  ledger_.release(value);
}

void TrackedStorages::hand_over_in_place(engine::Value& value, Verdict reason) {
  if (value.producer == nullptr) return keep_in_place(value, reason);
  engine_.transfers().end_store(value);
  CheckpointStorage* storage = Slot::of(value).storage();
  DTR_REQUIRE(storage != nullptr && storage->value == &value);
  // A storage that another thread is dropping cannot be referred to any more.
  if (auto alive = Slot::of(value).lock_storage()) {
    listener_.on_turning_plain(*alive, value, reason);
    stop_resisting_accumulation(*alive);
    checkpoint_tensor::drop_later(std::move(alive));
  }
  storage->value = nullptr;
  Slot::of(value).detach();
  ledger_.hand_over(value);
}

bool TrackedStorages::evict(CheckpointStorage& storage) {
  return storage.value != nullptr && !device_.is_capturing() && ledger_.evict(*storage.value);
}

std::int64_t TrackedStorages::evict_all() {
  std::vector<engine::Value::Handle> handles;
  for (const engine::Value* value : engine_.idle_constants().list())
    handles.push_back(value->handle());
  for (const engine::Value* value : engine_.residency().evictable())
    handles.push_back(value->handle());
  if (handles.empty() || device_.is_capturing()) return 0;
  return std::ranges::count_if(handles, [&](engine::Value::Handle handle) {
    engine::Value* value = engine_.graph().find(handle);
    return value != nullptr && value->is_live() && engine_.residency().can_evict(*value) &&
           ledger_.evict(*value);
  });
}

}  // namespace dtr::runtime
