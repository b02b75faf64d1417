// A guess at the work of a call that has not been timed.
#pragma once

#include "cost/profile.h"
#include "overloads/arguments.h"

namespace dtr::overloads {

cost::Work estimate_work(const OperatorInfo& info, const Arguments& tensors, bool causal,
                         std::span<const c10::IValue> results);

}  // namespace dtr::overloads
