#pragma once

#include <ATen/core/dispatch/RegistrationHandleRAII.h>

#include <vector>

namespace dtr::hooks {

// Operators without a tensor argument never reach our dispatch key. From this call on, zeros, ones
// and full are recorded all the same within a forward pass, where they are masks and the targets of
// scatters. Elsewhere they are weights, data and state, which stay plain.
void hook_factories(std::vector<c10::RegistrationHandleRAII>& registrations);

}  // namespace dtr::hooks
