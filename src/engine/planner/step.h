// One training step, reduced to what planning needs and free of the ids that differ between steps.
#pragma once

#include <limits>
#include <span>
#include <vector>

#include "engine/trace.h"

namespace dtr::engine::planner {

using Index = std::int32_t;
inline constexpr Index kNone = -1;
inline constexpr Index kNever = std::numeric_limits<Index>::max();

// A call, anchor, keep or hand-over. Replays can run before any moment.
struct Moment {
  std::string_view name;  // Empty unless it is a call.
  // Both are of the step up to and including this moment: its structure, which leaves out all
  // sizes, and the bytes of its results.
  std::uint64_t hash = 0;
  Bytes made = 0;
  Nanos cost = 0;
  Bytes fixed = 0;       // Memory that no plan can change: untracked, constant or anchored.
  Bytes fixed_peak = 0;  // The most of that since the previous moment.
  Bytes allocates = 0;
  Bytes replay_scratch = 0;
  RowInfo rows;
  Index whole_item = kNone;  // That of RowInfo::whole_input.
  // Its results come back by a fetch, so that its replays read nothing; see Note [Plans that
  // offload].
  bool is_fetched = false;
  // Its ranges in Step::inputs and Step::outputs.
  Index first_input = 0;
  Index end_input = 0;
  Index first_output = 0;
  Index end_output = 0;
};

// A value that the step makes, in the order of creation.
struct Item {
  Bytes bytes = 0;
  Index producer = kNone;    // A moment; none for a constant.
  Index overwrites = kNone;  // The item whose buffer a replay may take.
  // The moment after which the buffer is no longer the plan's, as it is overwritten or fixed.
  Index lost_at = kNever;
  Index fixed_until = 0;       // From lost_at to this moment it is part of the fixed memory.
  Index released_at = kNever;  // The first moment at which the program no longer holds it.

  bool is_fixed(Index moment) const { return lost_at < moment && moment < fixed_until; }
  // Whether one buffer can hold it from the first of these moments to the second.
  bool can_stay(Index from, Index to) const { return from > lost_at || to <= lost_at; }
};

// A constant that may be offloaded. It is part of the fixed memory.
struct Offloadable {
  Index item;
  bool is_older;  // Than the step.
  Index from = 0;
  Index until = kNever;
  bool is_taken_out = false;  // The step anchors or keeps it.
};

struct Write {
  Index moment;
  Index item;
};

// How far a step has got.
struct Progress {
  Index moments = 0;
  std::uint64_t hash = 0;  // These two as in Moment.
  Bytes made = 0;
  Bytes first_untracked = 0;
  std::string_view next;  // The name of the moment that is about to come.
};

struct Step {
  std::vector<Moment> moments;  // The last stands for the step's end.
  std::vector<Index> inputs;    // Items, none twice in one moment.
  std::vector<Index> outputs;
  std::vector<Item> items;
  std::vector<Offloadable> offloadables;  // In the order of their items.
  std::vector<Write> writes;              // To those, in order.
  std::vector<Index> backward_starts;
  // Whether it reads values of earlier steps. If so, it is taken to leave its own for the next.
  bool reads_older_values = false;
  Bytes first_untracked = 0;     // The untracked level at the first moment.
  std::uint64_t first_hash = 0;  // Of the constants that it begins with.

  Index size() const { return static_cast<Index>(moments.size()); }
  std::span<const Index> inputs_of(Index moment) const {
    const Moment& m = moments[moment];
    return {inputs.begin() + m.first_input, inputs.begin() + m.end_input};
  }
  std::span<const Index> inputs_of_replay(Index moment) const {
    return moments[moment].is_fetched ? std::span<const Index>() : inputs_of(moment);
  }
  std::span<const Index> outputs_of(Index moment) const {
    const Moment& m = moments[moment];
    return {outputs.begin() + m.first_output, outputs.begin() + m.end_output};
  }
};

}  // namespace dtr::engine::planner
