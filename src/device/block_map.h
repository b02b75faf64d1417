// Note [The block map]
// Asking PyTorch's allocator where its blocks lie takes as long as a few hundred operators. So we
// ask once, and then follow its reports of each block and segment that comes or goes. A report that
// does not fit makes us ask again. The map only ever advises: where a block has really come to lie
// is read from its address.
#pragma once

#include <dtr/export.h>

#include <cstdint>
#include <map>
#include <set>
#include <span>

#include "engine/types.h"

namespace dtr::device {

using Address = std::uintptr_t;

struct Range {
  Address address = 0;
  engine::Bytes bytes = 0;

  Address end() const { return address + bytes; }
  bool overlaps(const Range& other) const { return address < other.end() && other.address < end(); }
  bool operator==(const Range&) const = default;
};

struct Block : Range {
  bool is_free = true;
};

// Memory that the driver gave in one piece. Free blocks merge only within a segment.
struct Segment : Range {
  // An expandable segment can give back its free pages; any other, only all of itself.
  bool expandable = false;
};

// The blocks of one pool of a cache. No change of it takes more than logarithmic time.
class DTR_API BlockMap {
 public:
  using Blocks = std::map<Address, Block>;
  using Holes = std::set<std::pair<engine::Bytes, Address>>;  // The free blocks, by size.

  // REQUIRES: the blocks are in order, with no gaps, and there is at least one.
  void add_segment(std::span<const Block> blocks, bool expandable);

  // The driver has given the allocator this memory. Expandable segments that touch become one.
  // False if the map has some of it already.
  [[nodiscard]] bool grow(Range memory, bool expandable);
  // The allocator has given this memory back to the driver. False if it lies in no one hole.
  [[nodiscard]] bool shrink(Range memory);

  // The allocator has served a request from the start of a hole. It hands out the rest of the hole
  // too, if that is less than `least_rest`. Both are false if the map has no such block.
  [[nodiscard]] bool take(Range request, engine::Bytes least_rest);
  [[nodiscard]] bool give_back(Address address);

  const Blocks& blocks() const { return blocks_; }
  const Holes& holes() const { return holes_; }
  const std::map<Address, Segment>& segments() const { return segments_; }
  // The segments' sizes and addresses, the smallest first.
  const std::set<std::pair<engine::Bytes, Address>>& segments_by_size() const { return by_size_; }

  // Null if the address lies in none.
  const Segment* segment_at(Address address) const;

  engine::Bytes bytes() const { return bytes_; }

 private:
  void list_segment(Segment segment);
  Segment unlist_segment(Address address);
  void add_hole(Range hole);
  void remove_hole(Range hole);
  void replace_hole(Range old_hole, Range new_hole);
  bool can_merge(const Blocks::value_type& first, const Blocks::value_type& second) const;

  Blocks blocks_;
  Holes holes_;
  std::map<Address, Segment> segments_;
  std::set<std::pair<engine::Bytes, Address>> by_size_;
  engine::Bytes bytes_ = 0;
};

}  // namespace dtr::device
