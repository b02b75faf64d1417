// Why the results of a call can be evicted, or why they stay resident.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "engine/types.h"

namespace dtr::runtime {

// verdict.cpp describes each, in this order.
enum class Verdict : std::uint8_t {
  kRecorded,
  // By the moment of the call.
  kAfterBudget,
  kPaused,
  kCapturing,
  kGradient,
  kUpdate,
  kTunedConvolution,
  // By its operator.
  kSharesStorages,
  kHiddenState,
  kCustomOperator,
  kOpaqueArgument,
  kNondeterministic,
  // By its tensors.
  kSmall,
  kSpecialTensor,
  kOtherDevice,
  kWrittenByGraph,
  kWritesPlainTensor,
  kExposedInput,
  kNoRoomForCopy,
  // By what its kernel did, or what happened while that ran.
  kFellBack,
  kResized,
  kConcurrentWrite,
  // By what happened later.
  kAddressTaken,
  kLeavesShardedBlock,
  kKept,
  kCopiedInput,
};

// In a few words, such as "custom operator".
std::string_view describe(Verdict verdict);

// What a user can do about it. `op` is the operator whose results stayed.
std::string remedy(Verdict verdict, std::string_view op);
bool names_operator(Verdict verdict);

}  // namespace dtr::runtime
