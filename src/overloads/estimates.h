// Guesses about a call whose signature has not been seen.
#pragma once

#include "device/profile.h"
#include "overloads/arguments.h"

namespace dtr::overloads {

device::Work estimate_work(const OperatorInfo& info, const Arguments& tensors, bool causal,
                           std::span<const c10::IValue> results);

// The bytes of the call's new results, from running it on the meta device. Empty if that fails, as
// it does where their sizes depend on the data.
std::optional<Bytes> predict_result_bytes(const OperatorInfo& info, const Arguments& tensors,
                                          std::span<const c10::IValue> values);

}  // namespace dtr::overloads
