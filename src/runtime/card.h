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
//  - After a step under pressure, the next forward pass begins by gathering: it trades all free
//    segments for up to three large ones, in which any size can be served. That waits for the
//    device, once. One segment would serve best, but one surviving tensor would keep all of it from
//    other streams and processes, so only a tight card gets just one.
//  - What cannot be moved must not cut those segments into short pieces. Gradients, optimizer state
//    and the forward pass's plain results are packed at the lower end of the smallest. The largest
//    results, which are fixed while an operator reads them, go to the edges.
//  - Holes remain, so the engine works to a lower limit than the card's. That margin grows if a
//    plan's values still have to be evicted for their places.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "device/accelerator.h"
#include "runtime/scopes.h"

namespace dtr::runtime {

using engine::Bytes;

// What has been learned of an accelerator's memory. It lasts across steps and scopes. Members need
// the lock unless they say otherwise.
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

  // A request has found no block with the cache at its target. `unmovable` includes the request.
  void note_miss(Bytes ceiling, Bytes unmovable);
  // Needs no lock.
  void note_request(Bytes bytes) {
    if (bytes > largest_request_.load(std::memory_order_relaxed)) largest_request_ = bytes;
  }
  void note_flush_for(Bytes request);
  void note_evicted_against_plan(Bytes bytes) { evicted_against_plan_ += bytes; }

  // The most that may be in use: the scope's limit, or what strict=False has raised it to.
  Bytes limit() const;
  // The part of the ceiling that large blocks may take.
  static Bytes usable(Bytes ceiling);
  // What the allocator may hold before values are moved rather than new segments taken.
  Bytes cache_target(Bytes ceiling) const;

  bool is_gathered() const { return crowded_ && gathered_; }
  bool serves_from_gathered(Bytes request) const;
  // Whether a block that will not be movable may well outlast the next few operators.
  bool may_last(Bytes request) const;
  // Whether a lasting block would keep a large segment from being gathered.
  bool would_tie_down(const device::Segment& segment, Bytes request) const;
  // These two need no lock. They spare most requests from taking it.
  bool is_crowded() const { return crowded_; }
  bool belongs_at_an_edge(Bytes request) const { return request >= least_for_edge_; }

 private:
  // In 64ths of the card.
  static constexpr int kFirstMargin = 2;
  static constexpr int kLargestMargin = 8;

  void become_crowded(Bytes ceiling);
  void review_last_step();
  bool has_lost_its_model() const;
  void gather_segments(bool flush);
  void take_segments(Bytes bytes);
  bool allocates_from_default_pool();
  std::vector<device::Segment> large_segments();

  const engine::Engine& engine_;
  device::Accelerator& device_;
  const Scopes& scopes_;

  // The cache's target when it was last reached, or 0. The rest of this group is about that target.
  Bytes reached_target_ = 0;
  bool gathered_ = false;
  std::int64_t flushes_when_gathered_ = 0;
  std::optional<c10::Stream> gathered_stream_;
  Bytes shortfall_of_others_ = 0;  // What small blocks and other streams have lacked since.
  bool outgrew_segments_ = false;
  Bytes most_unmovable_ = 0;  // Beyond what was in use when the forward pass began.
  int margin_parts_ = kFirstMargin;
  std::atomic<Bytes> least_for_edge_ = engine::kNoLimit;

  std::atomic<bool> crowded_ = false;  // Whether the governing scope has about that target.
  Bytes steady_ceiling_ = 0;           // The ceiling, without its small changes.

  // Of the last step that had a backward pass.
  bool was_pressed_ = false;  // It evicted, or its shapes changed on a nearly full card.
  Bytes last_largest_request_ = 0;
  Bytes last_limit_ = 0;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> some_weights_;

  // Of this step.
  Bytes resting_ = 0;  // In use when its forward pass began.
  std::int64_t evictions_before_ = 0;
  Bytes evicted_against_plan_ = 0;
  bool after_forward_ = false;
  std::atomic<Bytes> largest_request_ = 0;
  ska::flat_hash_set<Bytes> weight_sizes_;
};

}  // namespace dtr::runtime
