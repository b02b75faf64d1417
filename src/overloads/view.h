#pragma once

#include <c10/util/FunctionRef.h>

#include "overloads/arguments.h"

namespace dtr::overloads {

// Runs an operator that reads no data. Views share their base's storage, so they need no recipe,
// and the base may stay evicted.
void run_view(const OperatorInfo& info, c10::DispatchKeySet keys, torch::jit::Stack& stack);

// The same for an operator whose one tensor is `base`, and that returns one.
at::Tensor run_view_of(const at::Tensor& base, c10::function_ref<at::Tensor()> kernel);

// For a change of layout or of storage, which moves the tensor's version and no data. Where
// versions are how we detect unseen writes, the data must be made safe all the same.
void before_version_moves(const c10::TensorImpl& tensor);

// Makes each result that shares a checkpoint storage a checkpoint tensor.
void wrap_aliases(std::span<c10::IValue> results);

}  // namespace dtr::overloads
