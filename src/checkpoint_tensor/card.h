// Note [A full card]
// Bytes under the limit are not enough: a request needs one free block. PyTorch's allocator keeps
// the segments that it once took, and never merges blocks across them:
//
//     xs = [f(x) for _ in range(200)]   # Fills the card with 200 segments of 100 MiB.
//     ...                               # Twenty of them are evicted.
//     logits = head(h)                  # 2 GiB. No block fits, and the card has no room.
//
// The allocator then flushes: it waits for the device, and gives its free segments back, only to
// need them again in the next step. So once the cache has reached its target, the card is crowded:
//  - A request that finds no block gets one cleared for it. Values in its way are copied to holes
//    elsewhere, which costs far less than recomputing them and leaves the policy's choices alone.
//  - The next forward pass begins by gathering: it trades all free segments for a single one, in
//    which any size can be served. That waits for the device, once.
//  - What cannot be moved must not cut that segment into short pieces. Gradients and optimizer
//    state, which may stay for good, are packed at its lower end. The largest results, which are
//    fixed while an operator reads them, go to its edges.
//  - Holes remain, so the engine works to a lower limit than the card's. That margin grows if a
//    plan's values still have to be evicted for their places.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "checkpoint_tensor/scopes.h"
#include "device/accelerator.h"

namespace dtr::checkpoint_tensor {

using engine::Bytes;

// What has been learned of an accelerator's memory. It lasts across steps and scopes. Members need
// the lock, or a loan of it, unless they say otherwise.
class Card {
 public:
  Card(const engine::Engine& engine, device::Accelerator& device, const Scopes& scopes)
      : engine_(engine), device_(device), scopes_(scopes) {}

  // The limit for the engine under the governing scope: at most that scope's.
  Bytes choose_working_limit();
  // The step cannot keep to that limit, which from now on leaves no margin.
  void give_up_margin() { margin_parts_ = 0; }

  void begin_step();
  void begin_forward();
  void begin_backward();
  void end_step();

  // A request has found no block with the cache at its target. `unmovable` includes the request.
  void note_miss(Bytes ceiling, Bytes unmovable);
  void note_evicted_against_plan(Bytes bytes) { evicted_against_plan_ += bytes; }

  // The most that may be in use: the scope's limit, or what strict=False has raised it to.
  Bytes limit() const;
  // The part of the ceiling that large blocks may take.
  static Bytes usable(Bytes ceiling);
  // What the allocator may hold before values are moved rather than new segments taken.
  Bytes cache_target(Bytes ceiling) const;

  bool is_crowded() const { return crowded_; }
  // Whether a request of this size is probably a gradient or optimizer state.
  bool may_last(Bytes request) const { return weight_sizes_.count(request) != 0; }
  // Whether a lasting block would keep a large segment from being gathered.
  bool would_tie_down(const device::Segment& segment, Bytes request) const;
  // These two need no lock. They spare most requests from taking it.
  bool expects_lasting_blocks() const { return after_forward_; }
  bool belongs_at_an_edge(Bytes request) const { return request >= least_for_edge_; }

 private:
  // In 64ths of the card.
  static constexpr int kFirstMargin = 2;
  static constexpr int kLargestMargin = 8;

  void become_crowded(Bytes ceiling);
  void gather_segments(bool flush);
  std::vector<device::Segment> large_segments();

  const engine::Engine& engine_;
  device::Accelerator& device_;
  const Scopes& scopes_;

  // The cache's target when it was last reached, or 0. The rest of this group is about that target.
  Bytes reached_target_ = 0;
  bool gathered_ = false;
  std::int64_t flushes_when_gathered_ = 0;
  Bytes most_unmovable_ = 0;
  int margin_parts_ = kFirstMargin;
  std::atomic<Bytes> least_for_edge_ = engine::kNoLimit;

  bool crowded_ = false;      // Whether the governing scope has about that target.
  Bytes steady_ceiling_ = 0;  // The ceiling, without its small changes.

  // Of this step.
  std::int64_t evictions_before_ = 0;
  Bytes evicted_against_plan_ = 0;
  std::atomic<bool> after_forward_ = false;
  ska::flat_hash_set<Bytes> weight_sizes_;
};

}  // namespace dtr::checkpoint_tensor
