#include "device/block_map.h"

namespace dtr::device {
namespace {

template <typename Part>
const Part* find_containing(const std::map<Address, Part>& parts, Address address) {
  const auto after = parts.upper_bound(address);
  if (after == parts.begin()) return nullptr;
  const Part& part = std::prev(after)->second;
  return address < part.end() ? &part : nullptr;
}

}  // namespace

void BlockMap::add_segment(std::span<const Block> blocks, bool expandable) {
  const Address start = blocks.front().address;
  const auto bytes = static_cast<engine::Bytes>(blocks.back().end() - start);
  segments_[start] = {{start, bytes}, expandable};
  by_size_.emplace(bytes, start);
  bytes_ += bytes;
  for (const Block& block : blocks) {
    blocks_[block.address] = block;
    if (block.is_free) add_hole(block);
  }
}

bool BlockMap::take(Range request, engine::Bytes least_rest) {
  const auto found = blocks_.find(request.address);
  if (found == blocks_.end() || !found->second.is_free || found->second.bytes < request.bytes) {
    return false;
  }
  Block& block = found->second;
  remove_hole(block);
  block.is_free = false;
  const Block rest{{request.end(), block.bytes - request.bytes}};
  if (rest.bytes == 0 || rest.bytes < least_rest) return true;
  block.bytes = request.bytes;
  blocks_.emplace_hint(std::next(found), rest.address, rest);
  add_hole(rest);
  return true;
}

bool BlockMap::give_back(Address address) {
  const auto found = blocks_.find(address);
  if (found == blocks_.end() || found->second.is_free) return false;
  found->second.is_free = true;
  add_hole(found->second);
  merge_with_next(found);
  if (found != blocks_.begin()) merge_with_next(std::prev(found));
  return true;
}

const Block* BlockMap::block_at(Address address) const { return find_containing(blocks_, address); }

const Segment* BlockMap::segment_at(Address address) const {
  return find_containing(segments_, address);
}

void BlockMap::add_hole(const Block& hole) {
  holes_.emplace(hole.bytes, hole.address);
  free_bytes_ += hole.bytes;
}

void BlockMap::remove_hole(const Block& hole) {
  holes_.erase({hole.bytes, hole.address});
  free_bytes_ -= hole.bytes;
}

void BlockMap::merge_with_next(Blocks::iterator block) {
  const auto next = std::next(block);
  if (next == blocks_.end() || !block->second.is_free || !next->second.is_free ||
      segments_.contains(next->first)) {
    return;
  }
  remove_hole(block->second);
  remove_hole(next->second);
  block->second.bytes += next->second.bytes;
  blocks_.erase(next);
  add_hole(block->second);
}

}  // namespace dtr::device
