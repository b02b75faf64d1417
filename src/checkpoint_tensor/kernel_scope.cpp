#include "checkpoint_tensor/kernel_scope.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>

namespace dtr::checkpoint_tensor {
namespace {

thread_local KernelScope* innermost = nullptr;

}  // namespace

KernelScope::KernelScope(std::string_view name, bool trusted, bool recorded)
    : outer_(std::exchange(innermost, this)), name_(name), trusted_(trusted), recorded_(recorded) {}

KernelScope::~KernelScope() { innermost = outer_; }

bool KernelScope::active() { return innermost != nullptr || at::in_parallel_region(); }

bool KernelScope::declares_writes() {
  return (innermost != nullptr && innermost->trusted_) || at::in_parallel_region();
}

bool KernelScope::is_recorded() { return innermost != nullptr && innermost->recorded_; }

std::string_view KernelScope::name() { return innermost != nullptr ? innermost->name_ : ""; }

void KernelScope::note_shortage(std::exception_ptr error, Shortage kind) {
  if (innermost == nullptr || innermost->shortage_ == Shortage::kRefusal) return;
  if (!innermost->error_) innermost->had_onednn_ = at::globalContext().userEnabledMkldnn();
  innermost->error_ = std::move(error);
  innermost->shortage_ = kind;
}

bool KernelScope::was_refused() {
  return innermost != nullptr && innermost->shortage_ == Shortage::kRefusal;
}

void KernelScope::allow_fallback() {
  if (innermost != nullptr) innermost->shortage_ = Shortage::kOfDevice;
}

bool KernelScope::run(c10::function_ref<void()> kernel, Shortage tolerated) {
  try {
    kernel();
    if (shortage_ <= tolerated) return shortage_ != Shortage::kNone;
  } catch (const Abort&) {  // NOLINT(bugprone-empty-catch): the noted error follows.
  } catch (const c10::Error&) {
    // cuDNN, for one, reports that it found no engine.
    if (!error_ || tolerated == Shortage::kRefusal) throw;
  }
  at::globalContext().setUserEnabledMkldnn(had_onednn_);
  std::rethrow_exception(error_);
}

}  // namespace dtr::checkpoint_tensor
