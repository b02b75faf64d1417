// Keeps maps of the CUDA allocator's blocks up to date; see Note [The block map].
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <map>
#include <mutex>

#include "device/block_cache.h"

namespace dtr::device {

// It must last as long as the process, as the allocator never forgets a tracker.
class BlockFollower {
 public:
  BlockFollower(c10::DeviceIndex device, const BlockCache& cache)
      : device_(device), cache_(cache) {}

  // A stream, and whether the blocks are its large ones.
  using Pool = std::pair<const void*, bool>;
  // As BlockCache::blocks_for. The allocator is followed from the first call on.
  const BlockMap& map_of(Pool pool);
  // As BlockCache::take_may_have_changed.
  bool take_may_have_changed() {
    return !is_attached_ || (has_changed_ && has_changed_.exchange(false));
  }

 private:
  using TraceEntry = c10::CachingDeviceAllocator::TraceEntry;

  struct Report {
    TraceEntry::Action action;
    Pool pool;
    Range range;
  };

  void note(const TraceEntry& entry);
  void catch_up();
  bool apply(const Report& report, BlockMap& map) const;
  bool apply_allocation(const Report& report, BlockMap& map) const;
  BlockMap take_snapshot(Pool pool) const;

  c10::DeviceIndex device_;
  const BlockCache& cache_;
  std::atomic<bool> is_attached_ = false;
  std::atomic<bool> has_changed_ = true;
  std::map<Pool, BlockMap> maps_;  // One that is in doubt is dropped.
  std::vector<Report> applying_;

  // The allocator reports under its own lock, where we must not take the runtime's.
  std::mutex mutex_;
  std::vector<Report> reports_;
  std::atomic<bool> follows_small_blocks_ = false;  // Few programs ever need that.
  std::atomic<bool> has_dropped_reports_ = false;
};

}  // namespace dtr::device
