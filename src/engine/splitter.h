// Note [Split calls]
// A product's bits depend on its shape, and a sum's on its order, so neither can run by tiles and
// stay exact. With exact=False such a call may be split: its rows are cut into blocks of one size,
// and it always runs a block at a time, whether its result is streamed, made whole or replayed.
//
//     logits = h @ w    # Each block of h gives the same block of logits, whenever it is asked for.
//     g.T @ h           # The blocks' products are added up in float32, always in their order.
//
// So the bits depend on this one decision, which goes by sizes and the limit. What is evicted, and
// when, may go on depending on measured times.
#pragma once

#include <map>
#include <optional>

#include "engine/trace.h"

namespace dtr::engine {

class Splitter {
 public:
  // What the program holds, whether or not it is resident.
  struct Holdings {
    Bytes staying = 0;    // That cannot leave the device.
    Bytes evictable = 0;  // All the rest.
  };

  // Whether a tensor is so large that it is better never made whole, in this room.
  static bool is_wide(Bytes bytes, Bytes room);
  void begin_step();
  void begin_backward() { is_in_backward_ = true; }
  // Splits the call, with blocks that suit the room.
  RowInfo split(const SplitInfo& call, Bytes room);
  // Until a call is split, this goes by the wide results that have stayed whole.
  bool is_wide_in_this_step(Bytes bytes) const;
  // Empty if the call is to stay whole.
  RowInfo decide(const SplitInfo& call, Bytes limit, const Holdings& holdings);

 private:
  Bytes needed_to_stay_whole(const SplitInfo& call) const;

  bool is_in_backward_ = false;
  Bytes narrow_activations_ = 0;  // What the program held before its first wide result.
  // Of the wide results that this step has left whole.
  Bytes largest_whole_ = 0;
  Bytes all_whole_ = 0;
  std::optional<Bytes> room_;  // As it was when the step outgrew its limit.
  // By the bytes of a row. So a product, its loss and its gradients all have the same blocks.
  std::map<Bytes, std::int32_t> block_rows_;
};

// The trace as it would be with exact=False under this limit.
Trace split_calls(Trace trace, Bytes limit);

}  // namespace dtr::engine
