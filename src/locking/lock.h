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
//  - Files are opened, read and written without the lock. See wait_unlocked and when_unlocked.
//  - The device's allocator may still block. So if the holder stalls, an allocation stops waiting
//    and passes the limit. See AllocationLock.
//
// The compiler checks who holds the lock. A runtime, and so each of its parts, is reached by way of
// a function that asks for a LockProof, and only taking the lock gives one:
//
//     const Lock lock;
//     Runtime::get(lock, device).scopes().update_statistics();
//
// A part of a runtime needs no proof to use the parts that its constructor was given, as its caller
// has shown one. A class that is also called without the lock keeps such parts in a Guarded.
// PyTorch hands out tensors and storages with no proof, so comments mark their guarded members.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>

#include "engine/contract.h"
#include "locking/watched_mutex.h"

namespace dtr::locking {

class LockProof {
 public:
  LockProof(const LockProof&) = delete;
  LockProof& operator=(const LockProof&) = delete;

 private:
  friend class Lock;
  friend class AllocationLock;
  LockProof() = default;
};

// Holds a T, which may be a reference, where only the lock's holder can reach it.
template <typename T>
class Guarded {
 public:
  template <typename... Arguments>
  explicit Guarded(Arguments&&... arguments) : value_(std::forward<Arguments>(arguments)...) {}
  T& get(const LockProof& /*lock*/) { return value_; }

 private:
  T value_;
};

class Lock : public LockProof {
 public:
  Lock();
  ~Lock();
};

// The lock for code inside an allocation. It converts to false if it could not be had.
class AllocationLock {
 public:
  // An allocator that takes the GIL makes the holder need it all the time. Then this does let go of
  // the GIL. The function is asked only if the lock is taken.
  explicit AllocationLock(const std::function<bool()>& allocator_takes_gil);
  ~AllocationLock();

  explicit operator bool() const { return held_; }
  const LockProof& operator*() const {
    DTR_REQUIRE(held_);
    return proof_;
  }

 private:
  LockProof proof_;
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

// Runs `wait` with the lock free, if it is held. Unlike Unlocked, it does not run the work of
// when_at_rest or drop_later, so it may be used inside an allocation. It keeps the GIL unless the
// lock's next holder stalls. `wait` must not take the lock. See Note [Waiting for a disk].
void wait_unlocked(const std::function<void()>& wait);

// Runs `work` now if the lock is not held. Else the thread that next frees the lock outside an
// allocation runs it. `work` must not throw.
void when_unlocked(std::function<void()> work);

// Tells whether the lock has been taken anew since this object was made, so that what it guards may
// have changed.
class Interference {
 public:
  Interference();
  bool has_happened() const;

 private:
  std::uint64_t acquisitions_;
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
