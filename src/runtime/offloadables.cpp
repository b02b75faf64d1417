#include "runtime/offloadables.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>

#include "checkpoint_tensor/checkpoint_tensor_impl.h"
#include "checkpoint_tensor/exposure.h"
#include "checkpoint_tensor/write_watch.h"
#include "device/cpu.h"
#include "device/raw_tensor.h"
#include "runtime/autograd_clock.h"
#include "runtime/origins.h"
#include "runtime/runtime.h"
#include "runtime/writes.h"

namespace dtr::runtime {
namespace {

using checkpoint_tensor::GuardedTensorImpl;
using checkpoint_tensor::holders;
using checkpoint_tensor::peek_storage;
using checkpoint_tensor::reference_to;
using checkpoint_tensor::Slot;
using Prospect = CheckpointStorage::Prospect;
using TensorPointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

// A smaller tensor is not worth the system's call.
constexpr std::size_t kLeastOffloadedBytes = 4096;

// In the order of their allowing, which plans depend on.
struct Allowed {
  std::vector<WeakTensor> tensors;
  ska::flat_hash_set<const c10::TensorImpl*> index;
};

Allowed& allowed() {
  static auto* const tensors = new Allowed;
  return *tensors;
}

std::atomic<bool> has_ever_allowed_any = false;

void forget_dead_tensors() {
  std::erase_if(allowed().tensors, [](const WeakTensor& tensor) {
    return tensor.expired() && allowed().index.erase(tensor._unsafe_get_target()) > 0;
  });
}

bool is_worth_offloading(const c10::TensorImpl& tensor) {
  const bool known_class =
      &typeid(tensor) == &typeid(c10::TensorImpl) || GuardedTensorImpl::is(tensor);
  return known_class && tensor.layout() == c10::kStrided && !tensor.is_python_dispatch() &&
         !tensor.has_symbolic_sizes_strides() && peek_storage(tensor) != nullptr &&
         peek_storage(tensor)->nbytes() >= kLeastOffloadedBytes;
}

// Expires when this thread ends.
std::weak_ptr<void> this_threads_life() {
  thread_local const auto life = std::make_shared<char>();
  return life;
}

// Autograd's threads count as the one that called them, which waits for them.
void note_borrower(CheckpointStorage& storage) {
  if (storage.prospects_thread == std::this_thread::get_id() || is_in_backward()) return;
  const std::weak_ptr<void> life = this_threads_life();
  std::erase_if(storage.borrowing_threads, [&](const std::weak_ptr<void>& other) {
    return other.expired() || other.lock() == life.lock();
  });
  storage.borrowing_threads.push_back(life);
}

bool is_borrowed_by_another_thread(const CheckpointStorage& storage) {
  return std::ranges::any_of(storage.borrowing_threads, [](const std::weak_ptr<void>& life) {
    return !life.expired() && life.lock() != this_threads_life().lock();
  });
}

// Whether anything but so many tensors can reach the bytes. Guarded tensors may be left out.
bool is_shared(c10::StorageImpl& storage, std::size_t tensors) {
  if (checkpoint_tensor::is_noted_as_exposed(storage)) return true;
  const CheckpointStorage* ours = CheckpointStorage::from(&storage);
  if (ours == nullptr)
    return &typeid(storage) != &typeid(c10::StorageImpl) || holders(storage) != tensors;
  // numpy() makes a storage unresizable, and its array holds a tensor that looks like any other.
  return holders(storage) != tensors &&
         (!storage.resizable() || std::cmp_greater(holders(storage), ours->tensors.load()));
}

// For a storage that stays as it is. Throws as a fetch does.
void check_if_mapped(c10::StorageImpl& storage) {
  if (const auto damaged = transfer::find_damaged_copy(storage._mutable_data_ptr_no_checks()))
    damaged->view_on_host();
}

// The buffer may be the last to hold a storage that Python knows.
void drop_later(c10::DataPtr buffer) {
  locking::drop_later(new c10::DataPtr(std::move(buffer)),
                      [](void* old) { delete static_cast<c10::DataPtr*>(old); });
}

}  // namespace

void Offloadables::allow(Tensors tensors) {
  forget_dead_tensors();
  for (c10::TensorImpl* tensor : tensors) {
    if (!is_worth_offloading(*tensor) || !allowed().index.insert(tensor).second) continue;
    TensorPointer borrowed = TensorPointer::reclaim(tensor);  // A new reference might take the GIL.
    allowed().tensors.emplace_back(borrowed);
    borrowed.release();
    has_ever_allowed_any = true;
  }
  for (Runtime* runtime : Runtime::all()) runtime->offloadables().adopt_allowed(tensors);
}

bool Offloadables::disallow(const c10::TensorImpl& tensor) {
  if (allowed().index.erase(&tensor) == 0) return false;
  std::erase_if(allowed().tensors,
                [&](const WeakTensor& other) { return other._unsafe_get_target() == &tensor; });
  return true;
}

void Offloadables::before_new_data(const c10::TensorImpl& tensor) {
  if (!has_ever_allowed_any) return;
  const locking::Lock lock;
  if (allowed().index.count(&tensor) == 0) return;
  for (Runtime* runtime : Runtime::all()) runtime->offloadables().on_turned_plain();
}

void Offloadables::adopt_allowed() {
  if (!runtime_.engine().link().is_open()) return;
  forget_dead_tensors();
  const std::vector<WeakTensor> weak = allowed().tensors;
  if (weak.empty()) {
    has_plain_ones_ = false;
    return;
  }
  std::vector<TensorPointer> alive;
  std::vector<c10::TensorImpl*> tensors;
  {
    const locking::Unlocked unlocked;  // Taking a reference to a tensor may take the GIL.
    for (const WeakTensor& tensor : weak) {
      if (TensorPointer strong = tensor.lock())
        tensors.push_back(alive.emplace_back(std::move(strong)).get());
    }
  }
  const auto let_go = c10::make_scope_exit([&] {
    for (TensorPointer& tensor : alive) checkpoint_tensor::drop_later(std::move(tensor));
  });
  has_plain_ones_ = false;
  lent_bytes_ = 0;
  try {
    adopt_allowed(tensors);
  } catch (...) {
    has_plain_ones_ = true;
    throw;
  }
}

void Offloadables::adopt_allowed(Tensors tensors) {
  device::Device& device = runtime_.device();
  if (!runtime_.engine().link().is_open() || device.is_capturing()) return;
  std::vector<std::vector<c10::TensorImpl*>> groups;  // Of those that share a storage.
  ska::flat_hash_map<const c10::StorageImpl*, std::size_t> places;
  for (c10::TensorImpl* tensor : tensors) {
    if (!is_worth_offloading(*tensor) || peek_storage(*tensor)->device() != device.id()) continue;
    const auto [place, is_new] = places.emplace(peek_storage(*tensor), groups.size());
    if (is_new) groups.emplace_back();
    if (std::ranges::count(groups[place->second], tensor) == 0)
      groups[place->second].push_back(tensor);
  }
  for (const auto& group : groups) {
    CheckpointStorage* storage = CheckpointStorage::from(peek_storage(*group.front()));
    if (storage != nullptr && storage->stays_for_good()) {
      check_if_mapped(*storage);
      continue;
    }
    const engine::Value* value = storage != nullptr ? storage->value.load() : nullptr;
    if (value == nullptr || !value->offloadable || value->pinned) {
      if (value != nullptr) runtime_.storages().keep(*storage);
      storage = adopt_storage_of(group);
    }
    if (storage == nullptr) {
      has_plain_ones_ = true;
      continue;
    }
    storage->prospect = Prospect::kAfterLoans;
    storage->prospects_thread = std::this_thread::get_id();
    runtime_.limiter().shrink_to(runtime_.engine().limit());
  }
}

Offloadables::LeftPlain Offloadables::count_left_plain() const {
  ska::flat_hash_map<c10::StorageImpl*, std::size_t> tensor_counts;
  for (const WeakTensor& tensor : allowed().tensors) {
    c10::StorageImpl* storage =
        tensor.expired() ? nullptr : peek_storage(*tensor._unsafe_get_target());
    if (storage != nullptr && storage->device() == runtime_.device().id() &&
        CheckpointStorage::tracked(storage) == nullptr) {
      ++tensor_counts[storage];
    }
  }
  LeftPlain left;
  for (const auto& [storage, tensors] : tensor_counts) {
    const CheckpointStorage* ours = CheckpointStorage::from(storage);
    const auto bytes = static_cast<Bytes>(storage->nbytes());
    if ((ours != nullptr && ours->stays_for_good()) ||
        runtime_.device().is_written_by_graph(*storage)) {
      left.for_good += bytes;
    } else if (ours != nullptr && is_borrowed_by_another_thread(*ours)) {
      left.by_threads += bytes;
    } else if (is_shared(*storage, tensors)) {
      left.shared += bytes;
    } else {
      left.until_loans_end += bytes;
    }
  }
  return left;
}

// Null if the storage must stay plain.
CheckpointStorage* Offloadables::adopt_storage_of(Tensors tensors) {
  c10::StorageImpl& old = *peek_storage(*tensors.front());
  if (!is_used_only_through(old, tensors)) {
    check_if_mapped(old);
    return nullptr;
  }
  // One whose file is damaged goes back to being offloaded, so that every use of it fails.
  auto damaged = transfer::find_damaged_copy(old._mutable_data_ptr_no_checks());
  if (!damaged && !take_into_own_memory(old)) return nullptr;
  c10::intrusive_ptr<CheckpointStorage> made;
  CheckpointStorage* storage = CheckpointStorage::from(&old);
  if (storage == nullptr) {
    checkpoint_tensor::drop_later(reference_to(old));
    made = c10::make_intrusive<CheckpointStorage>(old, runtime_.storages());
    storage = made.get();
    Origins::instance().move(old, *storage);
  }
  for (c10::TensorImpl* tensor : tensors)
    checkpoint_tensor::ConvertedTensorImpl::convert(*tensor).attach(*storage);
  storage->exposed = false;
  add_constant(*storage, std::move(damaged));
  return storage;
}

// `tensors` may be left out if they are guarded.
bool Offloadables::is_used_only_through(c10::StorageImpl& storage, Tensors tensors) {
  if (RunningKernel::is_using(storage) || runtime_.device().is_written_by_graph(storage) ||
      is_shared(storage, tensors.size())) {
    return false;
  }
  const CheckpointStorage* ours = CheckpointStorage::from(&storage);
  return ours == nullptr || (ours->value == nullptr && !ours->stays_for_good() &&
                             !is_borrowed_by_another_thread(*ours));
}

// Copies a storage that lies in a file. False for one that lies in somebody else's memory.
bool Offloadables::take_into_own_memory(c10::StorageImpl& storage) {
  device::Device& device = runtime_.device();
  c10::DataPtr& buffer = storage._mutable_data_ptr_no_checks();
  const auto bytes = static_cast<Bytes>(storage.nbytes());
  const bool is_mapped =
      transfer::is_mapped_copy(buffer) || checkpoint_tensor::is_in_private_mapping(storage);
  if (device.has_allocated(buffer)) return true;
  if (!runtime_.limiter().evict_for_adoption(bytes)) return false;
  if (!is_mapped) {
    device.notice(storage);
    return device.has_allocated(buffer);
  }
  const Bytes padding = reinterpret_cast<Bytes>(buffer.get()) % device.alignment();
  c10::DataPtr copy = device::skip(device.copy(buffer.get(), bytes, padding), padding);
  device.forget(storage);
  drop_later(std::exchange(buffer, std::move(copy)));
  storage.set_allocator(&device::cpu_allocator());
  if (CheckpointStorage::from(&storage) == nullptr) storage.set_resizable(true);
  return true;
}

void Offloadables::add_constant(CheckpointStorage& storage,
                                std::shared_ptr<transfer::Copy> only_copy) {
  auto borrowed = c10::intrusive_ptr<CheckpointStorage>::reclaim(&storage);
  auto slot = std::make_unique<Slot>(borrowed, std::nullopt);
  borrowed.release();
  slot->padding = reinterpret_cast<Bytes>(slot->buffer().get()) % runtime_.device().alignment();
  const auto bytes = static_cast<Bytes>(storage.nbytes());
  if (only_copy) {
    runtime_.device().forget(storage);
    drop_later(std::exchange(slot->buffer(), c10::DataPtr(nullptr, storage.device())));
    slot->copy = std::move(only_copy);
    storage.value = &runtime_.ledger().add_offloaded(bytes, std::move(slot));
    return;
  }
  engine::Value& value = runtime_.ledger().add_offloadable(bytes, std::move(slot));
  storage.value = &value;
  runtime_.offloader().pass_to_stream(value, runtime_.device().current_stream());
}

void Offloadables::adopt(CheckpointStorage& storage) {
  if (!runtime_.engine().link().is_open() || storage.exposed ||
      !is_used_only_through(storage, {}) ||
      !runtime_.device().has_allocated(storage._mutable_data_ptr_no_checks())) {
    return;
  }
  if (storage.prospect == Prospect::kOnceRead) storage.prospect = Prospect::kNone;
  add_constant(storage);
}

void Offloadables::adopt_in_place(c10::TensorImpl& tensor) {
  c10::TensorImpl* const tensors = &tensor;
  if (is_worth_offloading(tensor)) adopt_storage_of({&tensors, 1});
}

void Offloadables::adopt_once_read(CheckpointStorage& storage) {
  if (storage.value != nullptr || storage.prospect != Prospect::kNone) return;
  storage.prospect = Prospect::kOnceRead;
  storage.prospects_thread = std::this_thread::get_id();
  has_ever_put_one_off_ = true;
}

// Saving takes the address of every weight at once. On the CPU a mapping lets that keep the limit.
bool Offloadables::should_map(const engine::Value& value) const {
  const Bytes limit = runtime_.engine().limit();
  return runtime_.device().id().is_cpu() && lent_bytes_ + value.bytes > limit / 8 &&
         runtime_.device().bytes_in_use() + (value.resident ? 0 : value.bytes) > limit / 4 * 3;
}

bool Offloadables::lend(CheckpointStorage& storage) {
  if (storage.prospect == Prospect::kOnceRead) {
    // Other threads are those of the collective that is writing it.
    if (storage.prospects_thread == std::this_thread::get_id()) storage.prospect = Prospect::kNone;
    return true;
  }
  if (storage.prospect != Prospect::kAfterLoans) return false;
  note_borrower(storage);
  engine::Value* value = storage.value;
  if (value == nullptr) return true;

  const bool maps = should_map(*value) && runtime_.ledger().offload(*value);
  if (!maps) lent_bytes_ += value->bytes;
  runtime_.offloader().map_instead_of_fetching(maps ? value : nullptr);
  const auto end =
      c10::make_scope_exit([&] { runtime_.offloader().map_instead_of_fetching(nullptr); });
  runtime_.storages().hand_over(storage);
  if (!checkpoint_tensor::kCanWatchWrites) before_outside_write(storage);
  return true;
}

c10::DataPtr Offloadables::view_on_host(CheckpointStorage& storage) {
  engine::Value* value = storage.value;
  if (value == nullptr || !value->offloadable) return {};
  // One that is resident would otherwise be lent, which matters only where room is short.
  const bool has_room = runtime_.device().bytes_in_use() < runtime_.engine().limit() / 2;
  if ((value->resident && has_room) || !runtime_.ledger().offload(*value)) return {};
  return Slot::of(*value).copy->view_on_host();
}

}  // namespace dtr::runtime
