#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <vector>

namespace dtr::hooks {

// `plain.data = evicted` would give a tensor without our hooks a storage without data. PyTorch
// first asks an operator whether the two are compatible, on whatever thread, so we put a kernel on
// that. Returns the operator.
c10::OperatorHandle hook_set_data(std::vector<c10::RegistrationHandleRAII>& registrations);

}  // namespace dtr::hooks
