// The switch that routes a thread's operators through the runtime.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <exception>

namespace dtr::checkpoint_tensor {

// Below autograd and unused in PyTorch's core. It is only ever in a thread's include set: on a
// tensor it would change the tensor's type for the code that reads key sets.
inline constexpr c10::DispatchKey kDispatchKey = c10::DispatchKey::FPGA;
inline constexpr c10::DispatchKeySet kKeysBelow(c10::DispatchKeySet::FULL_AFTER, kDispatchKey);

inline void set_intercepting(bool on) {
  c10::impl::tls_set_dispatch_key_included(kDispatchKey, on);
}

// False inside a kernel that the runtime has called.
inline bool is_intercepting() {
  const auto keys = c10::impl::tls_local_dispatch_key_set();
  return keys.included_.has(kDispatchKey) && !keys.excluded_.has(kDispatchKey);
}

// Spans a kernel that the runtime has called. The operators that it calls are its own business.
class KernelScope {
 public:
  // A kernel that is not `trusted` may write tensors that its schema does not mention.
  explicit KernelScope(bool trusted = true);
  KernelScope(const KernelScope&) = delete;
  KernelScope& operator=(const KernelScope&) = delete;
  ~KernelScope();

  // Whether this thread is in such a kernel, or may be one of its workers.
  static bool active();
  static bool declares_writes();

  // Some kernels catch a refused allocation, switch oneDNN off for good and compute other bits.
  // This undoes the switch and throws the refusal again.
  void rethrow_swallowed_refusal() const;
  static void note_refusal(std::exception_ptr refusal);

 private:
  c10::impl::ExcludeDispatchKeyGuard exclude_{kDispatchKey};
  KernelScope* outer_;
  bool trusted_;
  std::exception_ptr refusal_;
  bool had_onednn_ = false;
};

}  // namespace dtr::checkpoint_tensor
