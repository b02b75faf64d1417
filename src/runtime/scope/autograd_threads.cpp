#include "runtime/scope/autograd_threads.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/autograd.h>
#include <unistd.h>

#include <chrono>
#include <future>
#include <thread>
#include <unordered_map>

#include "locking/lock.h"

namespace dtr::runtime {
namespace {

constexpr std::chrono::seconds kPatience(10);

// For each accelerator, the process that has its thread: a forked child inherits none.
using Owners = std::unordered_map<c10::Device, pid_t>;

Owners& owners(const locking::LockProof& /*lock*/) {
  static auto* all = new Owners;  // Never freed, as a daemon thread may outlive the statics.
  return *all;
}

// The accelerator's thread takes up this pass only when it has let go of the one before.
void run_empty_pass(c10::Device accelerator) {
  const at::Tensor leaf = at::empty({0}, accelerator).requires_grad_();
  torch::autograd::backward({leaf}, {at::empty({0}, accelerator)});
}

// A pass keeps its caller's thread-local state. A new thread has no Python object in that, so its
// pass is freed without the GIL.
void wait_for_thread_of(c10::Device accelerator) {
  std::packaged_task<void(c10::Device)> pass(run_empty_pass);
  const std::future<void> end = pass.get_future();  // An error stays in here: the program is over.
  std::thread caller(std::move(pass), accelerator);
  end.wait_for(kPatience) == std::future_status::ready ? caller.join() : caller.detach();
}

}  // namespace

void note_backward_on(c10::Device accelerator) { owners(locking::Lock())[accelerator] = getpid(); }

void wait_for_autograd_threads() {
  const Owners known = owners(locking::Lock());
  for (const auto& [accelerator, process] : known) {
    if (process == getpid()) wait_for_thread_of(accelerator);
  }
}

}  // namespace dtr::runtime
