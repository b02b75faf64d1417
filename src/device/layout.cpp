#include "device/layout.h"

#include <algorithm>

namespace dtr::device {
namespace {

using engine::Bytes;

using State = Block::State;

// Calls visit(segment, stretch) for each longest run of blocks that has no fixed one, and `bytes`.
template <typename Visit>
void for_each_stretch(std::span<const Segment> segments, Bytes bytes, Visit visit) {
  for (const Segment& segment : segments) {
    for (auto first = segment.blocks.begin(); first != segment.blocks.end();) {
      const auto end = std::ranges::find(first, segment.blocks.end(), State::kFixed, &Block::state);
      if (first != end && size_of({first, end}) >= bytes) visit(segment, Window(first, end));
      first = end == first ? end + 1 : end;
    }
  }
}

// The fewest blocks at either end of a stretch that hold `bytes`.
Window lower_end(Window stretch, Bytes bytes) {
  std::size_t count = 1;
  while (size_of(stretch.first(count)) < bytes) ++count;
  return stretch.first(count);
}

Window upper_end(Window stretch, Bytes bytes) {
  std::size_t count = 1;
  while (size_of(stretch.last(count)) < bytes) ++count;
  return stretch.last(count);
}

}  // namespace

Bytes size_of(Window window) {
  return static_cast<Bytes>(window.back().address - window.front().address) + window.back().bytes;
}

bool overlaps(Window window, Address address, Bytes bytes) {
  return window.front().address < address + bytes &&
         address < window.front().address + size_of(window);
}

Bytes bytes_in(Window window, Block::State state) {
  Bytes bytes = 0;
  for (const Block& block : window) bytes += block.state == state ? block.bytes : 0;
  return bytes;
}

std::optional<Window> find_cheapest_window(std::span<const Segment> segments, Bytes bytes) {
  std::optional<Window> best;
  Bytes least = 0;
  const auto movable = [](const Block& b) { return b.state == State::kMovable ? b.bytes : 0; };
  for_each_stretch(segments, bytes, [&](const Segment& /*segment*/, Window stretch) {
    auto first = stretch.begin();
    Bytes moved = 0;
    for (auto end = first + 1;; ++end) {
      moved += movable(end[-1]);
      while (first + 1 != end && size_of({first + 1, end}) >= bytes) moved -= movable(*first++);
      if (size_of({first, end}) >= bytes && (!best || moved < least)) {
        best = Window(first, end);
        least = moved;
      }
      if (end == stretch.end()) break;
    }
  });
  return best;
}

std::optional<Window> find_lowest_window(std::span<const Segment> segments, Bytes bytes) {
  std::optional<Window> best;
  Bytes smallest = 0;
  for_each_stretch(segments, bytes, [&](const Segment& segment, Window stretch) {
    if (best && size_of(segment.blocks) >= smallest) return;
    best = lower_end(stretch, bytes);
    smallest = size_of(segment.blocks);
  });
  return best;
}

std::optional<Edge> find_edge(std::span<const Segment> segments, Bytes bytes) {
  std::optional<Edge> best;
  Bytes shortest = 0;
  for_each_stretch(segments, bytes, [&](const Segment& segment, Window stretch) {
    if (best && size_of(stretch) >= shortest) return;
    const auto is_large = [&](const Block& block) { return 4 * block.bytes >= bytes; };
    const Block* const first = &stretch.front();
    const Block* const last = &stretch.back();
    const bool upper = first != &segment.blocks.front() && is_large(first[-1]) &&
                       (last == &segment.blocks.back() || !is_large(last[1]));
    best = {upper ? upper_end(stretch, bytes) : lower_end(stretch, bytes), upper};
    shortest = size_of(stretch);
  });
  return best;
}

std::vector<Window> find_releasable(std::span<const Segment> segments, Bytes bytes) {
  struct Candidate {
    Window window;
    Bytes free;
    Bytes moved;
  };
  std::vector<Candidate> candidates;
  const auto consider = [&](Window window) {
    if (bytes_in(window, Block::State::kFixed) > 0) return;
    const Bytes moved = bytes_in(window, State::kMovable);
    candidates.push_back({window, size_of(window) - moved, moved});
  };
  for (const Segment& segment : segments) {
    if (!segment.expandable) consider(segment.blocks);
    for (std::size_t i = 0; segment.expandable && i < segment.blocks.size(); ++i) {
      consider(Window(segment.blocks).subspan(i, 1));
    }
  }
  std::ranges::stable_sort(candidates, {}, [](const Candidate& candidate) {
    return static_cast<double>(candidate.moved) /
           static_cast<double>(candidate.moved + candidate.free);
  });
  std::vector<Window> chosen;
  for (const Candidate& candidate : candidates) {
    // What is free already goes in any case, so nothing may be moved into it.
    if (bytes <= 0 && candidate.moved > 0) break;
    chosen.push_back(candidate.window);
    bytes -= candidate.free + candidate.moved;
  }
  return bytes <= 0 ? chosen : std::vector<Window>();
}

}  // namespace dtr::device
