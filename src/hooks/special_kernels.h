// Kernels for the calls that never reach our dispatch key. Each hook lasts as long as the process.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace dtr::hooks {

// Operators without a tensor argument never reach our dispatch key. From this call on they are
// recorded all the same within a forward pass, where they are masks, noise and the outputs of
// foreign kernels. In an update they may become offloadable state. Elsewhere they are weights and
// data, which stay plain.
void hook_factories();

// empty_strided, recorded in whatever phase and unseen by modes: a buffer of generated code.
at::Tensor make_blank(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType type,
                      c10::Device device);

// PyTorch's sparse kernels outrank our dispatch key. From this call on, a product of a sparse and a
// dense matrix runs as a foreign kernel, which reads the sparse one's indices and values.
void hook_sparse_products();

// `plain.data = evicted` would give a tensor without our hooks a storage without data. PyTorch
// first asks an operator whether the two are compatible, on whatever thread, so we put a kernel on
// that. Returns the operator.
c10::OperatorHandle hook_set_data();

// The kernel stays for as long as the handle does.
inline c10::RegistrationHandleRAII register_kernel(const c10::OperatorName& op,
                                                   c10::DispatchKey key,
                                                   c10::KernelFunction kernel) {
  return c10::Dispatcher::singleton().registerImpl(op, key, std::move(kernel), std::nullopt,
                                                   nullptr, "torch_dtr");
}

inline void register_for_good(const c10::OperatorName& op, c10::DispatchKey key,
                              c10::KernelFunction kernel) {
  static auto* const handles = new std::vector<c10::RegistrationHandleRAII>;
  handles->push_back(register_kernel(op, key, std::move(kernel)));
}

}  // namespace dtr::hooks
