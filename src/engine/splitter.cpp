#include "engine/splitter.h"

#include <algorithm>
#include <bit>
#include <unordered_map>

namespace dtr::engine {
namespace {

// A gated MLP's backward pass holds six wide tensors, beside the narrow ones.
constexpr Bytes kPartsToSplit = 8;
constexpr Bytes kBlocksAtOnce = 4;  // In a usual chain, counted as float32.
constexpr Bytes kWholeAtOnce = 3;   // As that pass reads them.
constexpr std::int64_t kLeastRows = 8;
constexpr std::int64_t kMostRows = std::int64_t{1} << 30;

// The blocks take a quarter of what the gradients leave, so that a much longer chain fits too. They
// take half if the weight is large, as each block has to read all of it. Such a weight is a head's,
// whose gradient is the first to be made.
std::int32_t choose_block_rows(const SplitInfo& call, Bytes room) {
  constexpr std::int64_t kSizesInAnOctave = 8;  // Kernels are quickest on round numbers.
  const bool is_large = Splitter::is_wide(call.weight_bytes, room);
  const Bytes gradients = std::max(call.weight_bytes, is_large ? 0 : call.trained_bytes);
  const Bytes spare = std::max(room - gradients, room / 4) / (is_large ? 2 : 4);
  const std::int64_t rows = std::clamp(
      std::min(spare / kBlocksAtOnce / call.row_bytes, call.most_rows), kLeastRows, kMostRows);
  const auto octave = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(rows)));
  const std::int64_t unit = std::max(octave / kSizesInAnOctave, kLeastRows);
  return static_cast<std::int32_t>(rows / unit * unit);
}

// What the limit leaves beside the model. Other memory counts only in coarse steps, as it may
// depend on when another thread loads a batch, or on the garbage collector.
Bytes find_steady_room(const SplitInfo& call, Bytes limit, const Splitter::Holdings& holdings) {
  Bytes room = limit - std::min(call.model_bytes, holdings.staying);
  while (room > 0 && room / 4 * 3 > limit - holdings.staying) room = room / 4 * 3;
  return room;
}

// Follows what a trace's program holds.
class HoldingsOfTrace {
 public:
  Splitter::Holdings now() const { return {untracked_ + fixed_, evictable_}; }

  void on_event(const Event& event) {
    using Kind = Event::Kind;
    if (event.kind == Kind::kUntracked) untracked_ = event.bytes;
    if (event.kind == Kind::kConstant)
      add(event.value, event.bytes, event.placement == Placement::kFixed ? fixed_ : evictable_);
    if (event.kind == Kind::kRelease) remove(event.value);
    if (event.kind == Kind::kKeep || event.kind == Kind::kHandOver)
      untracked_ += remove(event.value);
    if (event.kind != Kind::kCall) return;
    for (const Result& result : event.results) {
      if (result.overwrites >= 0) remove(event.inputs[result.overwrites]);
      add(result.id, result.bytes, evictable_);
    }
  }

 private:
  void add(ValueId id, Bytes bytes, Bytes& total) {
    total += bytes;
    live_[id] = {bytes, &total};
  }
  Bytes remove(ValueId id) {
    const auto entry = live_.extract(id);
    if (entry.empty()) return 0;
    const auto [bytes, total] = entry.mapped();
    *total -= bytes;
    return bytes;
  }

  Bytes untracked_ = 0;
  Bytes fixed_ = 0;
  Bytes evictable_ = 0;
  std::unordered_map<ValueId, std::pair<Bytes, Bytes*>> live_;  // With the total that has it.
};

}  // namespace

bool Splitter::is_wide(Bytes bytes, Bytes room) { return bytes > room / kPartsToSplit; }

bool Splitter::is_wide_in_this_step(Bytes bytes) const {
  return room_ ? is_wide(bytes, *room_) : largest_whole_ > 0 && bytes >= largest_whole_;
}

void Splitter::begin_step() {
  is_in_backward_ = false;
  largest_whole_ = all_whole_ = 0;
  room_.reset();
  block_rows_.clear();
}

RowInfo Splitter::split(const SplitInfo& call, Bytes room) {
  RowInfo rows = call.rows;
  rows.block_rows =
      block_rows_.emplace(call.row_bytes, choose_block_rows(call, room)).first->second;
  rows.scratch_bytes = kBlocksAtOnce * rows.block_rows * call.row_bytes;
  return rows;
}

// A result that stays whole must still fit in the backward pass, beside the gradients of the
// weights and of the narrow activations. Asking for a little less leaves a small model whole at its
// plain peak. So does the upper bound for a large one, as a cross-entropy takes two more such
// tensors.
Bytes Splitter::needed_to_stay_whole(const SplitInfo& call) const {
  if (is_in_backward_) return call.plain_bytes;
  const Bytes eighth = call.rows.result_bytes / 8;
  return std::clamp(call.plain_bytes + call.trained_bytes + 2 * narrow_activations_ - 2 * eighth,
                    call.rows.whole_bytes, call.rows.whole_bytes + 15 * eighth);
}

RowInfo Splitter::decide(const SplitInfo& call, Bytes limit, const Holdings& holdings) {
  const Bytes spare = limit - holdings.staying - holdings.evictable;
  // Inference has no steps, so each batch that has room begins anew.
  if (room_ && !is_in_backward_ && spare >= 3 * call.wide_bytes) begin_step();
  const Bytes room = room_.value_or(find_steady_room(call, limit, holdings));
  if (!is_wide(call.wide_bytes, room)) return {};
  if (all_whole_ == 0) narrow_activations_ = holdings.evictable;
  if (!room_ && spare >= needed_to_stay_whole(call)) {
    largest_whole_ = std::max(largest_whole_, call.rows.result_bytes);
    all_whole_ += call.rows.result_bytes;
    return {};
  }
  room_ = room;
  // What has stayed whole is replayed whole, beside the blocks.
  const Bytes whole = std::min(all_whole_, kWholeAtOnce * largest_whole_);
  return split(call, std::max(room - whole, room / kPartsToSplit));
}

Trace split_calls(Trace trace, Bytes limit) {
  Splitter splitter;
  HoldingsOfTrace holdings;
  for (Event& event : trace) {
    if (event.kind == Event::Kind::kStep) splitter.begin_step();
    if (event.kind == Event::Kind::kBackward) splitter.begin_backward();
    if (event.kind == Event::Kind::kCall && event.call.split) {
      if (const RowInfo rows = splitter.decide(event.call.split, limit, holdings.now()))
        event.call.rows = rows;
    }
    holdings.on_event(event);
  }
  return trace;
}

}  // namespace dtr::engine
