// Note [The runtime's lock]
// One re-entrant lock guards all runtimes. Any allocation may need it, in order to evict, and an
// allocating thread may hold anything:
//
//     torch.get_rng_state()   # Allocates with the GIL and the generator's mutex held.
//
// If that thread let go of the GIL to wait, a second such call would take the GIL, wait for the
// generator, and never give it back. So an allocation lets go of nothing, and in return the lock's
// holder runs no foreign code, which might need what the other has:
//  - Kernels run without the lock, in first runs and in replays. See Unlocked.
//  - Dropping a tensor can run Python's finalizers, so it is put off until the lock is free.
//  - What is left is the device's allocator and the log's file, which may block. So if the holder
//    stalls, an allocation stops waiting and passes the limit. See AllocationLock.
#pragma once

#include <functional>
#include <mutex>

#include "locking/watched_mutex.h"

namespace dtr::locking {

class Lock {
 public:
  Lock();
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock();
};

// The lock for code inside an allocation. It converts to false if it could not be had.
class AllocationLock {
 public:
  // An allocator that takes the GIL makes the holder need it all the time. Then this does let go of
  // the GIL. The function is asked only if the lock is taken.
  explicit AllocationLock(const std::function<bool()>& allocator_takes_gil);
  AllocationLock(const AllocationLock&) = delete;
  AllocationLock& operator=(const AllocationLock&) = delete;
  ~AllocationLock();

  explicit operator bool() const { return held_; }

 private:
  bool held_ = true;
};

// Frees the lock, however often this thread has taken it, and takes it back at the end. Whatever it
// guards may have changed by then. REQUIRES: the lock is held.
class Unlocked {
 public:
  Unlocked();
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked();

 private:
  int depth_;
};

bool is_locked();
// Whether this thread has taken the lock just once, so that no caller is halfway through a change.
bool is_outermost_lock();

// REQUIRES for these three: the lock is held.
// Runs `work` under the lock when no change is under way: now, or before the lock is next freed.
void when_at_rest(std::function<void()> work);
// Calls drop(object) once the lock is free, and never inside an allocation.
void drop_later(void* object, void (*drop)(void*));
// Does now what those two have put off, which frees the lock for a moment.
void catch_up();

// To be called around fork(); both processes call the second.
void lock_before_fork();
void unlock_after_fork();

}  // namespace dtr::locking
