#include "runtime/tracked_storages.h"

#include <c10/util/ScopeExit.h>

#include "engine/contract.h"
#include "locking/lock.h"
#include "replay/recipe.h"
#include "runtime/modules.h"
#include "runtime/origins.h"
#include "runtime/running_kernels.h"
#include "runtime/writes.h"

namespace dtr::runtime {

using checkpoint_tensor::Slot;

namespace {

// Whoever knows a better reason corrects it.
void note_kept(CheckpointStorage& storage, const engine::Value& value) {
  if (value.producer == nullptr) return;
  Origins::instance().note(
      storage, {.reason = Verdict::kKept, .module = replay::Recipe::of(*value.producer).module});
}

}  // namespace

void TrackedStorages::on_released(CheckpointStorage& storage) {
  const locking::Lock lock;
  engine::Value* value = storage.value.exchange(nullptr);
  if (value == nullptr) return;
  Slot::of(*value).take_buffer_and_detach();
  locking::when_at_rest([this, value] {
    ledger_.release(*value);
    after_release_();
  });
}

void TrackedStorages::on_exposed(CheckpointStorage& storage) {
  const locking::Lock lock;
  if (offloadables_.lend(storage)) return;
  // One that torch.empty has just made is about to be filled, and is then as any plain tensor.
  const engine::Value* value = storage.value;
  const bool is_blank = value != nullptr && value->producer != nullptr &&
                        (value->producer->name == "aten::empty.memory_format" ||
                         value->producer->name == "aten::empty_strided");
  const bool is_constant = value != nullptr && value->producer == nullptr;
  hand_over(storage);
  if (is_constant) before_outside_write(storage);
  if (!is_blank) storage.exposed = true;
  if (Origin* origin = Origins::instance().find(&storage)) {
    origin->reason = Verdict::kAddressTaken;
    if (!this_threads_module().label.empty()) origin->module = this_threads_module().label;
  }
}

// Null if the storage is plain, as another thread may have made it meanwhile.
engine::Value* TrackedStorages::make_resident(CheckpointStorage& storage) {
  DTR_REQUIRE(locking::is_locked());
  for (;;) {
    engine::Value* value = storage.value;
    if (value == nullptr || value->resident) return value;
    ledger_.off_the_record([&] { engine_.restore(*value); });
  }
}

// See Note [A full card].
void TrackedStorages::pack_low(engine::Value& value) {
  if (placer_ != nullptr) ledger_.off_the_record([&] { placer_->pack_low(value); });
}

void TrackedStorages::keep(CheckpointStorage& storage) {
  engine::Value* value = make_resident(storage);
  if (value == nullptr) return;
  pack_low(*value);
  keep_in_place(*value);
}

void TrackedStorages::hand_over(CheckpointStorage& storage) {
  c10::StorageImpl* const impl = &storage;
  if (engine::Value* value = storage.value; value != nullptr && !device_.is_capturing()) {
    ledger_.off_the_record([&] { engine_.restore_as_planned(*value); });
  }
  while (make_resident(storage) != nullptr) {
    RunningKernel::await_replays({&impl, 1});
    engine::Value* value = storage.value;
    if (value == nullptr || !value->resident) continue;
    pack_low(*value);
    ledger_.await_store(*value);
    device_.await_own_uses(Slot::of(*value).buffer().get(), /*writes=*/true);
    hand_over_in_place(*value);
  }
}

void TrackedStorages::keep_all(const std::vector<engine::Value*>& values, Verdict reason) {
  // The values may be gone after a replay, so we go by their storages.
  std::vector<c10::weak_intrusive_ptr<CheckpointStorage>> storages;
  for (const engine::Value* value : values) {
    if (const auto& storage = Slot::of(*value).weak_storage()) storages.push_back(*storage);
  }
  for (const auto& weak : storages) {
    auto storage = weak.lock();
    if (!storage) continue;
    // Counted as a tensor's, our reference does not forbid moving or evicting the storage.
    ++storage->tensors;
    const auto let_go = c10::make_scope_exit([&] {
      --storage->tensors;
      if (storage->value == nullptr) checkpoint_tensor::drop_later(std::move(storage));
    });
    const engine::Value* value = storage->value;
    if (value == nullptr || (value->needs_replay() && held_.suspended().blocks(*value->producer)))
      continue;
    keep(*storage);
    if (Origin* origin = Origins::instance().find(storage.get())) origin->reason = reason;
  }
}

void TrackedStorages::keep_in_place(engine::Value& value) {
  // What was computed from it must not read the bytes that a running kernel is writing.
  if (value.being_overwritten && !value.consumers.empty()) return hand_over_in_place(value);
  auto storage = Slot::of(value).lock_storage();
  if (!storage) return;  // Another thread is dropping it.
  note_kept(*storage, value);
  storage->stop_resisting_accumulation();
  if (value.offloadable) offloadables_.on_turned_plain();
  ledger_.keep(value);
  storage->value = nullptr;
  held_.adopt(value, c10::Storage(std::move(storage)));
  ledger_.release(value);
}

void TrackedStorages::hand_over_in_place(engine::Value& value) {
  if (value.producer == nullptr) return keep_in_place(value);
  ledger_.await_store(value);
  CheckpointStorage* storage = Slot::of(value).storage();
  DTR_REQUIRE(storage != nullptr && storage->value == &value);
  // A storage that another thread is dropping cannot be referred to any more.
  if (auto alive = Slot::of(value).lock_storage()) {
    note_kept(*alive, value);
    alive->stop_resisting_accumulation();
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
  std::vector<engine::Value*> values = engine_.evictable_constants();
  if ((values.empty() && engine_.evictable().empty()) || device_.is_capturing()) return 0;
  std::erase_if(values, [](const engine::Value* value) { return !value->live; });
  std::ranges::copy_if(engine_.evictable(), std::back_inserter(values), &engine::Value::live);
  return std::ranges::count_if(values, [&](engine::Value* value) { return ledger_.evict(*value); });
}

}  // namespace dtr::runtime
