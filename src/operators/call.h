#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "operators/arguments.h"

namespace dtr::operators {

// One use of an operator, as the dispatcher has given it to us.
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

  // The device that an argument such as that of `to` names, with its index.
  std::optional<c10::Device> device_argument() const {
    if (info.device == OperatorInfo::kAbsent || !values[info.device].isDevice()) return {};
    const c10::Device target = values[info.device].toDevice();
    if (target.is_cpu() || target.is_meta()) return target.type();
    if (!c10::impl::hasDeviceGuardImpl(target.type())) return target;  // PyTorch will refuse it.
    return target.has_index() ? target : c10::impl::getDeviceGuardImpl(target.type())->getDevice();
  }
};

}  // namespace dtr::operators
