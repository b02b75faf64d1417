// Decides whether a call is recorded. Nothing here changes anything.
#pragma once

#include "runtime/calls/gradients.h"
#include "runtime/tiles/row_planner.h"

namespace dtr::runtime {

// The part of the verdict that holds for every call of the operator.
Verdict classify_operator(const OperatorInfo& info);

class Classifier {
 public:
  Classifier(const device::Device& device, const Scopes& scopes, const HeldInputs& held,
             const Gradients& gradients, const RowPlanner& rows)
      : device_(device), scopes_(scopes), held_(held), gradients_(gradients), rows_(rows) {}

  // By all that is known before the kernel runs. Recording::review has the last word after it.
  Verdict classify(const Call& call, const Circumstances& at, const engine::RowInfo& rows) const;

 private:
  Verdict classify_moment(const Call& call, const Circumstances& at) const;
  Verdict classify_tensors(const Call& call, const Circumstances& at) const;
  Verdict classify_argument(const Argument& argument, const Circumstances& at) const;

  const device::Device& device_;
  const Scopes& scopes_;
  const HeldInputs& held_;
  const Gradients& gradients_;
  const RowPlanner& rows_;
};

}  // namespace dtr::runtime
