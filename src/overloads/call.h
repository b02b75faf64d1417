// The first run of one operator. run_call in call.cpp is the place to start reading.
#pragma once

#include "overloads/arguments.h"
#include "runtime/runtime.h"

namespace dtr::overloads {

// What the dispatcher has given us.
struct Call {
  // Runs PyTorch's own kernel on `values`, and returns its results, which may be replaced.
  // If it is given results, it runs nothing, and takes those for the kernel's.
  using Kernel = c10::function_ref<std::span<c10::IValue>(std::vector<at::Tensor>* given)>;

  const OperatorInfo& info;
  c10::DispatchKeySet keys;
  std::span<c10::IValue> values;  // Until the kernel runs.
  Lifetime lifetime;
  Kernel kernel;
  Arguments tensors{info, values, lifetime};

  // See Note [Exposed memory].
  bool is_exposed(const Argument& argument, const checkpoint_tensor::HeldInputs& held) const;
  // The device that an argument such as that of `to` names, with its index.
  std::optional<c10::Device> device_argument() const;
};

// What holds when a call is made. REQUIRES: the lock is held.
struct Circumstances {
  Circumstances(runtime::Runtime& runtime, const Call& call);

  runtime::Runtime& runtime;
  c10::Device device;
  runtime::AutogradPosition position;
  std::optional<c10::Stream> stream;  // Empty unless the device is an accelerator.
  bool capturing;
  bool reads_checkpoints;
  bool causal;  // For attention.
  std::uint64_t signature;
  cost::CallStatistics::Entry known;  // Of earlier calls with that signature.
  // See Note [Costs on an accelerator]. Both are unset on other devices, and once the cost is
  // known.
  std::uint64_t family = 0;
  bool takes_stopwatch = false;
};

// Runs the call as PyTorch would, and records it if it can be replayed exactly.
void run_call(Call& call);
void run_boxed_call(const OperatorInfo& info, c10::DispatchKeySet keys, torch::jit::Stack& stack);

// For tests: makes every result be recomputed, by evicting all that can be after each operator.
// Calls come in pairs, which may nest.
void set_evict_after_every_call(bool on);

}  // namespace dtr::overloads
