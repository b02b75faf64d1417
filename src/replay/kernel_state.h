#pragma once

#include <c10/core/AutogradState.h>
#include <c10/core/Device.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <array>
#include <cstdint>
#include <optional>

#include "replay/process_state.h"

namespace dtr::replay {

// Everything besides its arguments and its generator that can change what a kernel computes.
class KernelState {
 public:
  // Reads this thread's state, and the process's settings that matter on `device`. Most concern
  // libraries that a pointwise operator does not use.
  KernelState(c10::DeviceType device, bool pointwise);

  // Applies a state while it exists. Process-wide settings are touched only if they have changed.
  class Guard;

  int threads() const;

  static constexpr std::size_t kMaxSettings = 24;

 private:
  void apply(const KernelState& current) const;

  c10::DeviceType device_;
  bool pointwise_;
  c10::impl::LocalDispatchKeySet keys_;
  c10::AutogradState autograd_;
  std::array<std::int16_t, kMaxSettings> settings_{};
};

class KernelState::Guard {
 public:
  explicit Guard(const KernelState& state)
      : applied_(state), before_(state.device_, state.pointwise_) {
    if (was_taken_ || before_.settings_ != applied_.settings_ || ProcessStateLock::is_taken()) {
      lock_.emplace();
      before_ = KernelState(state.device_, state.pointwise_);
    }
    applied_.apply(before_);
  }
  ~Guard() { before_.apply(applied_); }

 private:
  const KernelState& applied_;
  bool was_taken_ = ProcessStateLock::is_taken();  // While `before_` was being read.
  KernelState before_;
  std::optional<ProcessStateLock> lock_;
};

}  // namespace dtr::replay
