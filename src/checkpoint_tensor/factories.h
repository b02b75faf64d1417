#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace dtr::checkpoint_tensor {

// Operators without a tensor argument, such as zeros and randn, never reach our dispatch key, and
// an accelerator's allocator does not announce them. From this call on, room is made for them too.
void watch_factories();

// Replaces the kernel that chooses a factory's backend.
c10::RegistrationHandleRAII take_over_backend_select(c10::OperatorName name,
                                                     c10::KernelFunction kernel);

}  // namespace dtr::checkpoint_tensor
