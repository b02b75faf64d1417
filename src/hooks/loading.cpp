// What happens when the library is loaded, and around fork().
#include <c10/core/CPUAllocator.h>
#include <pthread.h>

#include "device/cpu.h"
#include "hooks/operators.h"
#include "replay/process_state.h"
#include "runtime/runtime.h"
#include "transfer/forks.h"

namespace dtr::hooks {
namespace {

void before_fork() {
  lock_operators();
  locking::lock_before_fork();
  device::lock_cpu_allocator();
  transfer::before_fork();
}

void unlock_all(bool in_child) {
  transfer::after_fork(in_child);
  device::unlock_cpu_allocator(in_child);
  locking::unlock_after_fork();
  unlock_operators();
}

void after_fork_in_parent() { unlock_all(/*in_child=*/false); }

void after_fork_in_child() {
  unlock_all(/*in_child=*/true);
  const locking::Lock lock;
  replay::note_forked_child();
  runtime::Process::get(lock).kernels.forget_other_threads();
  for (runtime::Runtime* runtime : runtime::Runtime::all(lock)) runtime->after_fork_in_child();
}

// At load, so that the CPU's count includes the models that are built before the first budget.
[[maybe_unused]] const bool kLoaded = [] {
  c10::SetCPUAllocator(&device::cpu_allocator(), std::numeric_limits<std::uint8_t>::max());
  return pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child) == 0;
}();

}  // namespace
}  // namespace dtr::hooks
