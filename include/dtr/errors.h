#pragma once

#include <c10/util/Exception.h>
#include <dtr/explanation.h>
#include <dtr/export.h>

#include <memory>
#include <string>

namespace dtr {

// The limit cannot be met. Tensors keep their values, and a step with a larger limit works.
class DTR_API BudgetExceeded : public c10::OutOfMemoryError {
 public:
  explicit BudgetExceeded(std::string message, Explanation explanation = {})
      : OutOfMemoryError(std::move(message)),
        explanation_(std::make_shared<const Explanation>(std::move(explanation))) {}

  // What held the memory, and a limit that should be enough.
  const Explanation& explanation() const { return *explanation_; }

 private:
  std::shared_ptr<const Explanation> explanation_;
};

}  // namespace dtr
