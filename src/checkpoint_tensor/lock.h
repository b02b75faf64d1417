// Note [The runtime's lock]
// One re-entrant lock guards all runtimes. It is not held while an operator first runs, except for
// a write to a checkpoint tensor, whose old version another thread's replay might read. It is held
// across replays. That leaves three ways to deadlock, and this file closes each:
//  - A kernel under the lock may allocate from its worker threads, which must then evict. So the
//    owner lends the lock while a kernel runs, and any thread may borrow it to evict.
//  - The owner or a borrower may need the GIL, as merely dropping a tensor can. So nobody waits for
//  the lock with
//    the GIL held.
//  - Dropping a storage can run Python finalizers that come back here in the middle of a change to
//    the engine. So such work is put off until the outermost lock ends.
#pragma once

#include <c10/core/Storage.h>

#include <functional>
#include <mutex>
#include <optional>

namespace dtr::checkpoint_tensor {

class Lock {
 public:
  Lock();
  explicit Lock(std::adopt_lock_t /*already_acquired*/);
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock();

  // Runs `work` under the lock once the engine is at rest: now, or when the outermost lock ends.
  void when_at_rest(std::function<void()> work);

  // Drops the storage after the outermost lock has ended. REQUIRES: the lock is held.
  static void drop_later(c10::Storage storage);
  // Does what was put off now, if this thread's one lock is the outermost. That lets go of it for a
  // moment. REQUIRES: the lock is held, and the engine is at rest.
  static void catch_up();

 private:
  bool took_back_loan_ = false;
};

// REQUIRES: the lock is held.
class Loan {
 public:
  Loan();
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan();
};

// Takes or borrows the lock. Its holder may evict, and change nothing else in the engine.
class EvictionLock {
 public:
  EvictionLock();
  EvictionLock(const EvictionLock&) = delete;
  EvictionLock& operator=(const EvictionLock&) = delete;
  ~EvictionLock();

 private:
  std::optional<Lock> owned_;
};

// Runs `wait`, without the GIL if this is a Python process.
void block_on(const std::function<void()>& wait);
void set_blocking_hook(void (*hook)(const std::function<void()>& wait));

// To be called around fork(); both processes call the second.
void lock_before_fork();
void unlock_after_fork();

}  // namespace dtr::checkpoint_tensor
