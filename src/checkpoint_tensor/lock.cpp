#include "checkpoint_tensor/lock.h"

#include <atomic>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace dtr::checkpoint_tensor {
namespace {

struct Shared {
  std::mutex mutex;
  std::mutex loan_mutex;  // Held by a borrower.
  bool lent = false;      // Guarded by loan_mutex.
  std::vector<std::function<void()>> put_off;
  std::vector<c10::Storage> to_drop;

  bool has_work() const { return !put_off.empty() || !to_drop.empty(); }
};

Shared& shared() {
  static auto* const state = new Shared;  // Tensors die after static destructors have run.
  return *state;
}

struct Owner {
  int depth = 0;
  bool lending = false;
};
thread_local Owner owner;

std::atomic<void (*)(const std::function<void()>&)> blocking_hook = nullptr;

// Its holder may need the GIL. The mutex is not kept while the GIL is taken back, which never
// returns to a daemon thread once the interpreter exits.
void lock_without_gil(std::mutex& mutex) {
  while (!mutex.try_lock()) {
    block_on([&] { const std::scoped_lock wait(mutex); });
  }
}

void set_lent(bool lent) {
  lock_without_gil(shared().loan_mutex);
  const std::scoped_lock guard(std::adopt_lock, shared().loan_mutex);
  shared().lent = lent;
  owner.lending = lent;
}

void acquire() { lock_without_gil(shared().mutex); }

void release() {
  Shared& state = shared();
  while (!state.put_off.empty()) {
    for (const auto& work : std::exchange(state.put_off, {})) work();
  }
  const std::vector<c10::Storage> dropped = std::exchange(state.to_drop, {});
  owner.depth = 0;
  state.mutex.unlock();
}

}  // namespace

Lock::Lock() {
  if (owner.depth == 0) {
    acquire();
  } else if (owner.lending) {
    set_lent(false);
    took_back_loan_ = true;
  }
  ++owner.depth;
}

Lock::Lock(std::adopt_lock_t /*already_acquired*/) { ++owner.depth; }

Lock::~Lock() {
  if (owner.depth > 1) {
    if (took_back_loan_) set_lent(true);
    --owner.depth;
    return;
  }
  release();
}

void Lock::catch_up() {
  if (!shared().has_work() || owner.depth > 1) return;
  release();
  acquire();
  owner.depth = 1;
}

void Lock::when_at_rest(std::function<void()> work) {
  if (owner.depth == 1) {
    work();
  } else {
    shared().put_off.push_back(std::move(work));
  }
}

void Lock::drop_later(c10::Storage storage) { shared().to_drop.push_back(std::move(storage)); }

Loan::Loan() { set_lent(true); }
Loan::~Loan() { set_lent(false); }

EvictionLock::EvictionLock() {
  Shared& state = shared();
  // Polls, because the owner may lend the lock and then wait for this thread.
  while (owner.depth == 0) {
    lock_without_gil(state.loan_mutex);
    if (state.lent) return;
    state.loan_mutex.unlock();
    if (state.mutex.try_lock()) {
      owned_.emplace(std::adopt_lock);
      return;
    }
    block_on([] { std::this_thread::sleep_for(std::chrono::microseconds(50)); });
  }
  owned_.emplace();
}

EvictionLock::~EvictionLock() {
  if (!owned_) shared().loan_mutex.unlock();
}

void block_on(const std::function<void()>& wait) {
  if (const auto hook = blocking_hook.load()) {
    hook(wait);
  } else {
    wait();
  }
}

void set_blocking_hook(void (*hook)(const std::function<void()>&)) { blocking_hook = hook; }

void lock_before_fork() {
  if (owner.depth++ == 0) acquire();
  lock_without_gil(shared().loan_mutex);
}

void unlock_after_fork() {
  shared().loan_mutex.unlock();
  if (--owner.depth == 0) shared().mutex.unlock();
}

}  // namespace dtr::checkpoint_tensor
