#pragma once

#include <c10/util/Exception.h>
#include <dtr/export.h>

#include <string>

namespace dtr {

// The limit cannot be met. Tensors keep their values, and a step with a larger limit works.
class DTR_API BudgetExceeded : public c10::OutOfMemoryError {
 public:
  explicit BudgetExceeded(std::string message) : OutOfMemoryError(std::move(message)) {}
};

}  // namespace dtr
