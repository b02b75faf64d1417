#pragma once

#include "checkpoint_tensor/held_inputs.h"
#include "cost/call_statistics.h"
#include "operators/call.h"
#include "runtime/scope/step_tracker.h"

namespace dtr::runtime {

using checkpoint_tensor::CheckpointStorage;
using engine::Bytes;
using operators::Argument;
using operators::Call;
using operators::OperatorInfo;
using operators::Quirk;

// What holds when a call is made.
struct Circumstances {
  c10::Device device;
  AutogradPosition position;
  std::optional<c10::Stream> stream;  // Empty unless the device is an accelerator.
  bool capturing = false;             // Whether a graph is being captured.
  bool reads_checkpoints = false;
  bool follows_from_gradients = false;  // See Note [What follows from gradients].
  Bytes min_bytes = 0;                  // Smaller results stay plain.

  bool causal = false;  // For attention.
  std::uint64_t signature = 0;
  cost::CallStatistics::Entry known;  // Of earlier calls with that signature.
  bool is_timed = false;
  // See Note [Costs on an accelerator]. 0 on other devices, and once the cost is known.
  std::uint64_t family = 0;
};

// Whether the operator, or a graph that is being captured, uses the arguments after the call.
inline bool keeps_using_arguments(const Call& call, const Circumstances& at) {
  return at.capturing || call.info.has(Quirk::kKeepsArguments);
}

// See Note [Exposed memory].
inline bool is_exposed(const Call& call, const Argument& argument,
                       const checkpoint_tensor::HeldInputs& held) {
  return held.is_exposed(argument.tensor(), /*may_be_a_weight=*/call.info.is_heavy());
}

// Whether it is `target.set_(source)`, with a tensor as the source.
inline bool is_set(const Call& call) {
  return call.info.has(Quirk::kSetsStorage) && call.tensors.size() == 2;
}

}  // namespace dtr::runtime
