// Why the results of a call can be evicted, or why they stay resident.
#pragma once

#include <array>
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
};

// In a few words, such as "custom operator".
std::string_view describe(Verdict verdict);

// The bytes of results, by verdict.
class VerdictTally {
 public:
  void add(Verdict verdict, engine::Bytes bytes) {
    bytes_[static_cast<std::size_t>(verdict)] += bytes;
  }
  // The largest amounts that stayed for a reason which a user can act on, as "8 MiB (custom
  // operator), 2 MiB (paused)". Empty if there are none.
  std::string summarize() const;

  static constexpr std::size_t kVerdicts = static_cast<std::size_t>(Verdict::kConcurrentWrite) + 1;

 private:
  std::array<engine::Bytes, kVerdicts> bytes_{};
};

}  // namespace dtr::runtime
