#include "replay/process_state.h"

#include <c10/util/Exception.h>

#include "locking/watched_mutex.h"

namespace dtr::replay {
namespace {

constexpr locking::Patience kReplayPatience(10'000);

locking::WatchedMutex*& state_mutex() {
  static auto* mutex = new locking::WatchedMutex;
  return mutex;
}

std::atomic<bool> state_is_taken = false;
thread_local int state_depth = 0;
bool in_forked_child = false;

}  // namespace

ProcessStateLock::ProcessStateLock() {
  if (state_depth == 0) {
    bool locked = state_mutex()->try_lock();
    // The mutex is not held while the GIL is taken back, for which its next user may be waiting.
    for (bool is_free = true; is_free && !locked;) {
      locking::block_on([&] {
        is_free = state_mutex()->lock_unless_stalled(kReplayPatience);
        if (is_free) state_mutex()->unlock();
      });
      locked = state_mutex()->try_lock();
    }
    TORCH_CHECK(locked,
                "torch_dtr cannot recompute a tensor on this thread, as a random operator that "
                "another thread is recomputing seems to wait for it. Pass the tensor to that "
                "operator as an argument, or call torch_dtr.pin() on it first.");
    state_is_taken = true;
  }
  ++state_depth;
}

ProcessStateLock::~ProcessStateLock() {
  if (--state_depth > 0) return;
  state_is_taken = false;
  state_mutex()->unlock();
}

bool ProcessStateLock::is_taken() { return state_is_taken; }

void note_forked_child() {
  in_forked_child = true;
  if (state_is_taken && state_depth == 0) {
    state_mutex() = new locking::WatchedMutex;
    state_is_taken = false;
  }
}

bool is_forked_child() { return in_forked_child; }

}  // namespace dtr::replay
