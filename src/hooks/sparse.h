#pragma once

#include <ATen/core/dispatch/RegistrationHandleRAII.h>

#include <vector>

namespace dtr::hooks {

// PyTorch's sparse kernels outrank our dispatch key. From this call on, a product of a sparse and a
// dense matrix runs as a foreign kernel, which reads the sparse one's indices and values.
void hook_sparse_products(std::vector<c10::RegistrationHandleRAII>& registrations);

}  // namespace dtr::hooks
