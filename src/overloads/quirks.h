// The few things about operators that their schemas do not say, or say wrongly.
#pragma once

#include <cstdint>
#include <string_view>

namespace dtr::overloads {

enum Quirk : std::uint32_t {
  kNoQuirk = 0,
  // Reads no data: an undeclared view, or a question about layouts.
  kTouchesNoData = 1 << 0,
  // Reads only the layout of its first argument.
  kShapeOnly = 1 << 1,
  // Its kernel calls other operators, which are better recorded one by one.
  kDecomposes = 1 << 2,
  // Writes running_mean and running_var without saying so, unless `training` is false.
  kWritesStatistics = 1 << 3,
  // Writes the `reserve` or `workspace` that its forward operator returned, without saying so.
  kWritesWorkspace = 1 << 4,
  // Holds on to its arguments' storages, or uses them after it has returned.
  kKeepsArguments = 1 << 5,
  // As kKeepsArguments, and may write any of them.
  kTakesArguments = 1 << 6,
  // Has state or effects that no argument shows.
  kNeverReplay = 1 << 7,
  // May give other bits on each run, there, unless deterministic algorithms are switched on.
  kRacyOnAccelerator = 1 << 8,
  kRacyOnThreads = 1 << 9,
  // Has no deterministic form on an accelerator; with kRacyOnThreads, none on several threads.
  kAlwaysRacyOnAccelerator = 1 << 10,
  // Has several engines; see Note [Convolution engines]. The transposed ones use atomics.
  kConvolution = 1 << 11,
  // Narrow an accelerator's race: to the order of sums and products, which integers do not feel;
  kRacesOnlyInRounding = 1 << 12,
  // or to which of several source values comes first.
  kRacesOnlyAmongValues = 1 << 13,
  // Reads no byte outside its arguments' views, as pointwise operators and products do not.
  kReadsOnlyViews = 1 << 14,
  // A custom operator that is replayed without allow_replay.
  kKnownPure = 1 << 15,
  // May give other bits on each run, on any device and with any settings.
  kAlwaysRacy = 1 << 16,
  // Writes `out` and `scheduler_metadata`, and appends any `k_new` to k and v, without saying so.
  kWritesAttentionBuffers = 1 << 17,
  // Its threads meet only where its one index tensor names a place twice.
  kRacesOnlyOnRepeatedIndices = 1 << 18,
};

// The quirks of "namespace::name". An in-place operator has those of its functional form.
unsigned quirks_of(std::string_view name);

}  // namespace dtr::overloads
