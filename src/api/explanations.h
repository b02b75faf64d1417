// What the Python package tells the library, so that explanations can name things.
#pragma once

#include <ATen/core/Tensor.h>
#include <dtr/export.h>

#include <optional>
#include <string_view>

namespace dtr::internal {

// A copy that lasts as long as the process.
DTR_API std::string_view intern_label(std::string_view label);
// `modules` is how many the module contains, which matters if it is the thread's outermost.
DTR_API void enter_module(std::string_view label, int modules);
// A quicker enter_module. In a backward pass, or outside any module, it only returns false.
DTR_API bool enter_inner_module(std::string_view label);
DTR_API void return_to_module(std::string_view label);

// `is_looked_up` is true for an embedding's table, whose rows are no layer's outputs.
DTR_API void note_weight(const at::Tensor& weight, std::string_view label, bool is_trained,
                         bool is_looked_up);
// For a weight that has been noted: whether DDP has it, and whether it is a shard of a larger one.
DTR_API void note_distribution(const at::Tensor& weight, bool is_replicated, bool is_sharded);
// `states` is how many tensors of the weight's size the optimizer takes for it.
DTR_API void note_optimized_weight(const at::Tensor& weight, int states, bool is_trained);
DTR_API void note_gradient(const at::Tensor& gradient);
DTR_API void note_optimizer_state(const at::Tensor& state);
// Whether the tensor's storage is known as a weight or an optimizer's state, or it has none.
DTR_API bool is_noted(const at::Tensor& tensor);

// An exception is leaving a budget, so the open logs of its device, or of all, are partial.
DTR_API void note_failure(std::optional<c10::Device> device);

}  // namespace dtr::internal
