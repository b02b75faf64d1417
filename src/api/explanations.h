// What the Python package tells the library, so that explanations can name things.
#pragma once

#include <ATen/core/Tensor.h>
#include <dtr/export.h>

#include <string_view>

namespace dtr::internal {

// A copy that lasts as long as the process.
DTR_API std::string_view intern_label(std::string_view label);
// `modules` is how many the module contains, which matters if it is the thread's outermost.
DTR_API void enter_module(std::string_view label, int modules);
DTR_API void return_to_module(std::string_view label);

// An empty label keeps the one that the weight has. `states` is how many tensors of its size an
// optimizer takes for it, or negative if that is not known.
DTR_API void note_weight(const at::Tensor& weight, std::string_view label, int states,
                         bool is_trained);
DTR_API void note_gradient(const at::Tensor& gradient);
DTR_API void note_optimizer_state(const at::Tensor& state);
// Whether one of those three has been told of the tensor's storage, or it has none.
DTR_API bool is_noted(const at::Tensor& tensor);

// An exception is leaving a budget, so the open logs end in a partial step.
DTR_API void note_failure();

}  // namespace dtr::internal
