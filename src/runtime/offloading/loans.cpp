#include "runtime/offloading/loans.h"

#include <c10/util/ScopeExit.h>

#include "checkpoint_tensor/callers.h"
#include "runtime/inputs/unwatched_writes.h"
#include "runtime/scope/autograd_clock.h"

namespace dtr::runtime {
namespace {

using Offloadable = CheckpointStorage::Offloadable;

// Expires when this thread ends.
std::weak_ptr<void> this_threads_life() {
  thread_local const auto life = std::make_shared<char>();
  return life;
}

// Autograd's threads count as the one that called them, which waits for them.
void note_borrower(CheckpointStorage& storage) {
  if (storage.offloading_thread == std::this_thread::get_id() || is_in_backward()) return;
  const std::weak_ptr<void> life = this_threads_life();
  std::erase_if(storage.borrowing_threads, [&](const std::weak_ptr<void>& other) {
    return other.expired() || other.lock() == life.lock();
  });
  storage.borrowing_threads.push_back(life);
}

}  // namespace

bool is_borrowed_by_another_thread(const CheckpointStorage& storage) {
  return std::ranges::any_of(storage.borrowing_threads, [](const std::weak_ptr<void>& life) {
    return !life.expired() && life.lock() != this_threads_life().lock();
  });
}

// Saving takes the address of every weight at once. On the CPU a mapping lets that keep the limit.
// A backward pass writes what it borrows, and written pages are memory.
bool Loans::should_map(const engine::Value& value) const {
  const Bytes limit = engine_.limit();
  return device_.id().is_cpu() && !is_in_backward() && lent_bytes_ + value.bytes > limit / 8 &&
         device_.bytes_in_use() + (value.is_resident() ? 0 : value.bytes) > limit / 4 * 3;
}

bool Loans::lend(CheckpointStorage& storage) {
  if (storage.becomes_offloadable == Offloadable::kOnceRead) {
    // Other threads are those of the collective that is writing it.
    if (storage.offloading_thread == std::this_thread::get_id())
      storage.becomes_offloadable = Offloadable::kNever;
    return true;
  }
  if (storage.becomes_offloadable != Offloadable::kAfterLoans) return false;
  note_borrower(storage);
  if (checkpoint_tensor::is_asked_by_foreign_code()) exposures_.addressed.insert(storage);
  engine::Value* value = storage.value;
  if (value == nullptr) return true;

  const Bytes bytes = value->bytes;
  const bool maps = should_map(*value) && ledger_.offload(*value);
  if (!maps) lent_bytes_ += bytes;
  offloader_.map_instead_of_fetching(maps ? value : nullptr);
  const auto end = c10::make_scope_exit([&] { offloader_.map_instead_of_fetching(nullptr); });
  storages_.hand_over(storage);
  before_address_leaves(writes_, storage);
  return true;
}

c10::DataPtr Loans::view_on_host(CheckpointStorage& storage) {
  engine::Value* value = storage.value;
  if (value == nullptr || !value->is_offloadable()) return {};
  // One that is resident would otherwise be lent, which matters only where room is short.
  const bool has_room = device_.bytes_in_use() < engine_.limit() / 2;
  if ((value->is_resident() && has_room) || !ledger_.offload(*value)) return {};
  return Slot::of(*value).copy->view_on_host();
}

}  // namespace dtr::runtime
