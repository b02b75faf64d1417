// Where the blocks of an accelerator's cache lie, and which of them to clear for a request.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "engine/types.h"

namespace dtr::device {

using Address = std::uintptr_t;

struct Block {
  enum class State : std::uint8_t {
    kFree,
    kSpare,    // It holds a value that is to be evicted in any case.
    kMovable,  // It holds a value that may be copied elsewhere, or evicted.
    kFixed,
  };

  Address address;
  engine::Bytes bytes;
  State state;
};

// Memory that the driver gave in one piece. Free blocks merge only within a segment.
struct Segment {
  std::vector<Block> blocks;  // By address, with no gaps. Never empty.
  // An expandable segment can give back its free pages; any other, only all of itself.
  bool expandable = false;
};

// Neighbouring blocks of one segment, none of them fixed. Clearing it leaves one free block.
using Window = std::span<const Block>;

// These take any run of neighbouring blocks.
engine::Bytes size_of(Window window);
engine::Bytes bytes_in(Window window, Block::State state);
bool overlaps(Window window, Address address, engine::Bytes bytes);

// The window of at least `bytes` that has the fewest bytes to move.
std::optional<Window> find_cheapest_window(std::span<const Segment> segments, engine::Bytes bytes);

// The window of at least `bytes` whose loss harms large requests least: the first, in the smallest
// segment that has one.
std::optional<Window> find_lowest_window(std::span<const Segment> segments, engine::Bytes bytes);

// For a request that takes much of a segment: the window at one end of the shortest stretch without
// fixed blocks that holds it. A large fixed block is an operator's input and will soon be gone, so
// the end away from it leaves the most room in one piece.
struct Edge {
  Window window;
  bool is_upper;
};
std::optional<Edge> find_edge(std::span<const Segment> segments, engine::Bytes bytes);

// What to clear so that emptying the cache gives `bytes` back to the driver. Empty if that cannot
// be done.
std::vector<Window> find_releasable(std::span<const Segment> segments, engine::Bytes bytes);

}  // namespace dtr::device
