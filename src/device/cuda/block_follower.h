// Keeps maps of the CUDA allocator's blocks up to date; see Note [The block map].
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <mutex>
#include <unordered_map>

#include "device/block_cache.h"

namespace dtr::device {

// It must last as long as the process, as the allocator never forgets a tracker.
class BlockFollower {
 public:
  BlockFollower(c10::DeviceIndex device, const BlockCache& cache) : device_(device), cache_(cache) {}

  // As BlockCache::large_blocks. The allocator is followed from the first call on.
  const BlockMap& map_of(const void* stream);

 private:
  using TraceEntry = c10::CachingDeviceAllocator::TraceEntry;

  struct Report {
    TraceEntry::Action action;
    const void* stream;
    Range range;
  };

  void note(const TraceEntry& entry);
  void catch_up();
  bool apply(const Report& report, BlockMap& map) const;
  BlockMap take_snapshot(const void* stream) const;

  c10::DeviceIndex device_;
  const BlockCache& cache_;
  bool is_attached_ = false;
  std::unordered_map<const void*, BlockMap> maps_;  // By stream. One that is in doubt is dropped.
  std::vector<Report> applying_;

  // The allocator reports under its own lock, where we must not take the runtime's.
  std::mutex mutex_;
  std::vector<Report> reports_;
  std::atomic<bool> has_dropped_reports_ = false;
};

}  // namespace dtr::device
