// Decides whether a call is recorded. Nothing here changes anything.
#pragma once

#include "overloads/call.h"

namespace dtr::overloads {

using runtime::Verdict;

// By all that is known before the kernel runs. Recording::review has the last word after it.
Verdict classify(const Call& call, const Circumstances& circumstances, bool follows_from_gradients,
                 const engine::RowInfo& rows);

// The part of that which holds for every call of the operator.
Verdict classify_operator(const OperatorInfo& info);

}  // namespace dtr::overloads
