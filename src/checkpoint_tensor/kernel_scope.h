// Whether this thread's operators come to the runtime, or belong to a kernel that it has called.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/FunctionRef.h>

#include <exception>
#include <string_view>

namespace dtr::checkpoint_tensor {

// Below autograd and unused in PyTorch's core. It is only ever in a thread's include set: on a
// tensor it would change the tensor's type for the code that reads key sets.
inline constexpr c10::DispatchKey kDispatchKey = c10::DispatchKey::FPGA;
inline constexpr c10::DispatchKeySet kKeysBelow(c10::DispatchKeySet::FULL_AFTER, kDispatchKey);

// False inside a kernel that the runtime has called.
inline bool is_intercepting() {
  const auto keys = c10::impl::tls_local_dispatch_key_set();
  return keys.included_.has(kDispatchKey) && !keys.excluded_.has(kDispatchKey);
}

// Spans a kernel that the runtime has called. The operators that it calls are its own business.
class KernelScope {
 public:
  // A kernel that is not `trusted` may write tensors that its schema does not mention.
  // The results of one that is `recorded` will be evictable. Errors call it `name`.
  explicit KernelScope(std::string_view name = {}, bool trusted = true, bool recorded = false);
  ~KernelScope();

  // Whether this thread is in such a kernel, or may be one of its workers.
  static bool active();
  static bool declares_writes();
  static bool is_recorded();
  // Empty outside a kernel.
  static std::string_view name();

  // Some kernels catch a failed allocation and compute other bits; on the CPU they also switch
  // oneDNN off for good. So the scope notes the error, and `run` sees to the rest.
  enum class Shortage : std::uint8_t {
    kNone,
    kOfDevice,  // Plain PyTorch would have met it too, so a first run may carry on.
    kRefusal,   // Of the limit.
  };
  static void note_shortage(std::exception_ptr error, Shortage kind);
  static bool was_refused();
  static void allow_fallback();
  // Thrown in place of the noted error, through handlers that must not catch it.
  struct Abort : std::exception {};

  // Runs the kernel. Throws the noted error if the kernel fails after it, or if it carries on after
  // a worse shortage than `tolerated`. Returns whether it carried on after any.
  bool run(c10::function_ref<void()> kernel, Shortage tolerated);

 private:
  c10::impl::ExcludeDispatchKeyGuard exclude_{kDispatchKey};
  KernelScope* outer_;
  std::string_view name_;
  bool trusted_;
  bool recorded_;
  Shortage shortage_ = Shortage::kNone;
  std::exception_ptr error_;
  bool had_onednn_ = false;
};

}  // namespace dtr::checkpoint_tensor
