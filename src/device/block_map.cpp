#include "device/block_map.h"

#include <utility>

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
  const Block hole = block;
  const engine::Bytes rest = hole.bytes - request.bytes;
  block.is_free = false;
  if (rest == 0 || rest < least_rest) {
    remove_hole(hole);
    return true;
  }
  block.bytes = request.bytes;
  blocks_.emplace_hint(std::next(found), request.end(), Block{{request.end(), rest}});
  replace_hole(hole, {request.end(), rest});
  return true;
}

bool BlockMap::give_back(Address address) {
  auto block = blocks_.find(address);
  if (block == blocks_.end() || block->second.is_free) return false;
  block->second.is_free = true;
  std::optional<Range> swallowed;
  if (const auto next = std::next(block); next != blocks_.end() && can_merge(*block, *next)) {
    swallowed = next->second;
    block->second.bytes += next->second.bytes;
    blocks_.erase(next);
  }
  if (block != blocks_.begin() && can_merge(*std::prev(block), *block)) {
    const auto previous = std::prev(block);
    if (swallowed) remove_hole(*swallowed);
    swallowed = previous->second;
    previous->second.bytes += block->second.bytes;
    blocks_.erase(std::exchange(block, previous));
  }
  swallowed ? replace_hole(*swallowed, block->second) : add_hole(block->second);
  return true;
}

const Block* BlockMap::block_at(Address address) const { return find_containing(blocks_, address); }

const Segment* BlockMap::segment_at(Address address) const {
  return find_containing(segments_, address);
}

void BlockMap::add_hole(Range hole) { holes_.emplace(hole.bytes, hole.address); }

void BlockMap::remove_hole(Range hole) { holes_.erase({hole.bytes, hole.address}); }

void BlockMap::replace_hole(Range old_hole, Range new_hole) {
  auto node = holes_.extract({old_hole.bytes, old_hole.address});
  node.value() = {new_hole.bytes, new_hole.address};
  holes_.insert(std::move(node));
}

bool BlockMap::can_merge(const Blocks::value_type& first, const Blocks::value_type& second) const {
  return first.second.is_free && second.second.is_free && !segments_.contains(second.first);
}

}  // namespace dtr::device
