#include "device/block_map.h"

#include <array>
#include <optional>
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

Range between(Address start, Address end) {
  return {start, static_cast<engine::Bytes>(end - start)};
}

// What is left of `whole` on either side of `middle`.
std::array<Range, 2> ends_of(Range whole, Range middle) {
  return {between(whole.address, middle.address), between(middle.end(), whole.end())};
}

}  // namespace

void BlockMap::add_segment(std::span<const Block> blocks, bool expandable) {
  list_segment({between(blocks.front().address, blocks.back().end()), expandable});
  for (const Block& block : blocks) {
    blocks_[block.address] = block;
    if (block.is_free) add_hole(block);
  }
}

bool BlockMap::grow(Range memory, bool expandable) {
  const auto after = segments_.lower_bound(memory.end());
  if (after != segments_.begin() && std::prev(after)->second.overlaps(memory)) return false;
  const auto joined_with = [&](Address neighbour) -> Range {
    const Segment* segment = segment_at(neighbour);
    const bool joins = expandable && segment != nullptr && segment->expandable;
    return joins ? unlist_segment(segment->address) : memory;
  };
  const Address start = joined_with(memory.address - 1).address;
  list_segment({between(start, joined_with(memory.end()).end()), expandable});
  blocks_[memory.address] = {memory, /*is_free=*/false};
  return give_back(memory.address);
}

bool BlockMap::shrink(Range memory) {
  const Block* found = find_containing(blocks_, memory.address);
  if (found == nullptr || !found->is_free || found->end() < memory.end()) return false;
  const Block hole = *found;
  blocks_.erase(hole.address);
  remove_hole(hole);
  for (const Range rest : ends_of(hole, memory)) {
    if (rest.bytes == 0) continue;
    blocks_[rest.address] = {rest};
    add_hole(rest);
  }
  const Segment segment = unlist_segment(segment_at(memory.address)->address);
  for (const Range rest : ends_of(segment, memory)) {
    if (rest.bytes > 0) list_segment({rest, segment.expandable});
  }
  return true;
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

const Segment* BlockMap::segment_at(Address address) const {
  return find_containing(segments_, address);
}

void BlockMap::list_segment(Segment segment) {
  segments_[segment.address] = segment;
  by_size_.emplace(segment.bytes, segment.address);
  bytes_ += segment.bytes;
}

Segment BlockMap::unlist_segment(Address address) {
  const Segment segment = segments_.extract(address).mapped();
  by_size_.erase({segment.bytes, address});
  bytes_ -= segment.bytes;
  return segment;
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
