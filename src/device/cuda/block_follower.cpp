#include "device/cuda/block_follower.h"

namespace dtr::device {
namespace {

using c10::CachingAllocator::AcceleratorAllocatorConfig;
namespace allocator = c10::cuda::CUDACachingAllocator;

// Nobody has looked at the maps for so many blocks, so one snapshot is cheap beside them.
constexpr std::size_t kMostReports = 1 << 17;

}  // namespace

const BlockMap& BlockFollower::map_of(Pool pool) {
  if (!pool.second) follows_small_blocks_ = true;
  if (!is_attached_) {
    allocator::attachAllocatorTraceTracker([this](const TraceEntry& entry) { note(entry); });
    is_attached_ = true;
  }
  catch_up();
  const auto found = maps_.find(pool);
  // What another thread does meanwhile may be applied twice. If that matters, it does not fit.
  return found != maps_.end() ? found->second : maps_[pool] = take_snapshot(pool);
}

void BlockFollower::note(const TraceEntry& entry) {
  if (entry.device_ != device_) return;
  has_changed_.store(true, std::memory_order_release);
  if (has_dropped_reports_ || entry.mempool_ != c10::MempoolId_t(0, 0)) return;
  const auto bytes = static_cast<engine::Bytes>(entry.size_);
  const auto report = [&](bool is_large) {
    if (!is_large && !follows_small_blocks_) return;
    const std::scoped_lock lock(mutex_);
    reports_.push_back({entry.action_, {entry.stream_, is_large}, {entry.addr_, bytes}});
    if (reports_.size() > kMostReports) has_dropped_reports_ = true;
  };
  switch (entry.action_) {
    case TraceEntry::ALLOC:
    case TraceEntry::FREE_COMPLETED:
      return report(bytes > BlockCache::kLargestSmallBlock);
    case TraceEntry::SEGMENT_ALLOC:
    case TraceEntry::SEGMENT_MAP:
      return report(entry.size_ != c10::CachingAllocator::kSmallBuffer);
    case TraceEntry::SEGMENT_FREE:
    case TraceEntry::SEGMENT_UNMAP:  // Its size does not tell the pool.
      report(false);
      return report(true);
    default:
      return;
  }
}

void BlockFollower::catch_up() {
  {
    const std::scoped_lock lock(mutex_);
    applying_.swap(reports_);
    if (has_dropped_reports_.exchange(false)) maps_.clear();
  }
  for (const Report& report : applying_) {
    const auto found = maps_.find(report.pool);
    if (found != maps_.end() && !apply(report, found->second)) maps_.erase(found);
  }
  applying_.clear();
}

bool BlockFollower::apply(const Report& report, BlockMap& map) const {
  switch (report.action) {
    case TraceEntry::ALLOC:
      return apply_allocation(report, map);
    case TraceEntry::FREE_COMPLETED:
      return map.give_back(report.range.address);
    case TraceEntry::SEGMENT_ALLOC:
    case TraceEntry::SEGMENT_MAP:
      return map.grow(report.range, /*expandable=*/report.action == TraceEntry::SEGMENT_MAP);
    default:  // Memory has gone back to the driver, perhaps from the stream's other pool.
      return map.segment_at(report.range.address) == nullptr || map.shrink(report.range);
  }
}

// A report gives the size that was asked for, so we work out the block's as the allocator does.
bool BlockFollower::apply_allocation(const Report& report, BlockMap& map) const {
  const engine::Bytes bytes = cache_.rounded(report.range.bytes);
  const engine::Bytes least_rest =
      !report.pool.second || AcceleratorAllocatorConfig::use_expandable_segments() ? 1
      : std::cmp_less(bytes, AcceleratorAllocatorConfig::max_split_size())
          ? BlockCache::kLargestSmallBlock + 1
          : engine::kNoLimit;
  return map.take({report.range.address, bytes}, least_rest);
}

BlockMap BlockFollower::take_snapshot(Pool pool) const {
  BlockMap map;
  for (const auto& info : allocator::get()->snapshot({0, 0}, /*include_traces=*/false).segments) {
    if (info.device != device_ || Pool(info.stream, info.is_large) != pool || info.blocks.empty() ||
        info.owner_private_pool_id != c10::MempoolId_t(0, 0)) {
      continue;
    }
    std::vector<Block> blocks;
    Address address = info.address;
    for (const auto& block : info.blocks) {
      blocks.push_back({{address, static_cast<engine::Bytes>(block.size)}, !block.active});
      address += block.size;
    }
    map.add_segment(blocks, info.is_expandable);
  }
  return map;
}

}  // namespace dtr::device
