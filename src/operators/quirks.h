// The few things about operators that their schemas do not say, or say wrongly. Apart from this
// table, only the row rules and the hooks that replace an operator's kernel know one by its name.
#pragma once

#include <cstdint>
#include <string_view>

namespace dtr::operators {

enum Quirk : std::uint64_t {
  kNoQuirk = 0,
  // Reads no data: an undeclared view, or a question about layouts.
  kTouchesNoData = 1ULL << 0,
  // Reads only the layout of its first argument.
  kShapeOnly = 1ULL << 1,
  // Its kernel calls other operators, which are better recorded one by one.
  kDecomposes = 1ULL << 2,
  // Writes running_mean and running_var without saying so, unless `training` is false.
  kWritesStatistics = 1ULL << 3,
  // Writes the `reserve` or `workspace` that its forward operator returned, without saying so.
  kWritesWorkspace = 1ULL << 4,
  // Holds on to its arguments' storages, or uses them after it has returned.
  kKeepsArguments = 1ULL << 5,
  // As kKeepsArguments, and may write any of them.
  kTakesArguments = 1ULL << 6,
  // Has state or effects that no argument shows.
  kNeverReplay = 1ULL << 7,
  // May give other bits on each run, there, unless deterministic algorithms are switched on.
  kRacyOnAccelerator = 1ULL << 8,
  kRacyOnThreads = 1ULL << 9,
  // Has no deterministic form on an accelerator; with kRacyOnThreads, none on several threads.
  kAlwaysRacyOnAccelerator = 1ULL << 10,
  // Has several engines; see Note [Convolution engines]. The transposed ones use atomics.
  kConvolution = 1ULL << 11,
  // Narrow an accelerator's race: to the order of sums and products, which integers do not feel;
  kRacesOnlyInRounding = 1ULL << 12,
  // or to which of several source values comes first.
  kRacesOnlyAmongValues = 1ULL << 13,
  // Reads no byte outside its arguments' views, as pointwise operators and products do not.
  kReadsOnlyViews = 1ULL << 14,
  // A custom operator that is replayed without allow_replay.
  kKnownPure = 1ULL << 15,
  // May give other bits on each run, on any device and with any settings.
  kAlwaysRacy = 1ULL << 16,
  // Writes `out` and `scheduler_metadata`, and appends any `k_new` to k and v, without saying so.
  kWritesAttentionBuffers = 1ULL << 17,
  // Its threads meet only where its one index tensor names a place twice.
  kRacesOnlyOnRepeatedIndices = 1ULL << 18,
  // Its tensors are the factors of a matrix product; or all but the first are.
  kMultiplies = 1ULL << 19,
  kAddsToProduct = 1ULL << 20,
  // Races only if it selects many, as topk does; or with replacement, which takes a cumsum.
  kSelects = 1ULL << 21,
  // Copies its argument to another type or device.
  kCasts = 1ULL << 22,
  // Its result has the very bytes and strides of its argument, or a cast of them.
  kCopies = 1ULL << 23,
  // Each element of its result depends on the same element of its inputs, though it has no tag.
  kElementwise = 1ULL << 24,
  // Does the same to each tensor of its lists.
  kWorksOnLists = 1ULL << 25,
  // Returns memory that it has not filled.
  kMakesBlank = 1ULL << 26,
  // Its second result is the order of its input.
  kSorts = 1ULL << 27,
  // Lays its first argument over another storage. In place, that moves the tensor's version.
  kSetsStorage = 1ULL << 28,
  // Each thread builds its kernel anew for every shape, which takes the host long.
  kBuiltPerThread = 1ULL << 29,
  // A collective that writes only its first argument, so a program that reads that has waited for
  // it. A broadcast is none, as its sender may read at once.
  kFillsFirstArgument = 1ULL << 30,
  // Waits for the collective that has made its argument.
  kAwaitsCollective = 1ULL << 31,
  // FSDP2's copy of its shards. Unlike other operators that communicate, it writes none of them.
  kOnlyReadsShards = 1ULL << 32,
  // Most of its time goes to arithmetic of this kind.
  kMatrixProductWork = 1ULL << 33,
  kConvolutionWork = 1ULL << 34,
  kAttentionWork = 1ULL << 35,
  kBackward = 1ULL << 36,
  kTransposed = 1ULL << 37,
  // Copies its second argument into its first.
  kCopiesInto = 1ULL << 38,
  // Treats each index of its lists by itself, and so gives the same bits for parts of them.
  kTreatsRowsApart = 1ULL << 39,
  // Says that it writes `grads`, and does so only if it is given a `grad_scale`.
  kWritesOnlyScaledGradients = 1ULL << 40,
};

using Quirks = std::uint64_t;

// The quirks of "namespace::name". An in-place operator has those of its functional form.
Quirks quirks_of(std::string_view name);

}  // namespace dtr::operators
