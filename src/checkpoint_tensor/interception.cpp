#include "checkpoint_tensor/interception.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>

namespace dtr::checkpoint_tensor {
namespace {

thread_local KernelScope* innermost = nullptr;

}  // namespace

KernelScope::KernelScope(bool trusted)
    : outer_(std::exchange(innermost, this)), trusted_(trusted) {}

KernelScope::~KernelScope() { innermost = outer_; }

bool KernelScope::active() { return innermost != nullptr || at::in_parallel_region(); }

bool KernelScope::declares_writes() {
  return (innermost != nullptr && innermost->trusted_) || at::in_parallel_region();
}

void KernelScope::note_refusal(std::exception_ptr refusal) {
  if (innermost == nullptr || innermost->refusal_) return;
  innermost->refusal_ = std::move(refusal);
  innermost->had_onednn_ = at::globalContext().userEnabledMkldnn();
}

void KernelScope::rethrow_swallowed_refusal() const {
  if (!refusal_) return;
  at::globalContext().setUserEnabledMkldnn(had_onednn_);
  std::rethrow_exception(refusal_);
}

}  // namespace dtr::checkpoint_tensor
