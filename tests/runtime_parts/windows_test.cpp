#include "device/layout.h"

#include <catch2/catch.hpp>
#include <sstream>

namespace {

using dtr::device::Block;
using dtr::device::Segment;
using dtr::device::Window;

// "f4 m2 | x1": a free block of 4 bytes and a movable one of 2, then a segment with a fixed one.
// `s` is a spare block. Each segment begins at the next multiple of 100.
std::vector<Segment> layout(const std::string& text) {
  std::vector<Segment> segments(1);
  std::istringstream words(text);
  dtr::device::Address address = 0;
  for (std::string word; words >> word;) {
    if (word == "|") {
      address = 100 * segments.size();
      segments.emplace_back();
      continue;
    }
    const auto state = static_cast<Block::State>(std::string_view("fsmx").find(word[0]));
    segments.back().blocks.push_back({address, std::stoi(word.substr(1)), state});
    address += segments.back().blocks.back().bytes;
  }
  return segments;
}

std::string range(std::optional<Window> window) {
  if (!window) return "none";
  const auto begin = window->front().address;
  return std::to_string(begin) + "-" + std::to_string(begin + size_of(*window));
}

}  // namespace

TEST_CASE("the cheapest window moves the fewest bytes, and spans no fixed block or segment's end") {
  CHECK(range(find_cheapest_window(layout("m4 f2 m1 f3 m4"), 6)) == "4-10");
  CHECK(range(find_cheapest_window(layout("f3 m2 f1 | s4 f2"), 6)) == "100-106");
  CHECK(range(find_cheapest_window(layout("f3 x1 f3 | f3"), 4)) == "none");
  CHECK(range(find_cheapest_window(layout("x1 x1 m9"), 4)) == "2-11");
}

TEST_CASE("the lowest window is the first of the smallest segment, whatever it has to move") {
  CHECK(range(find_lowest_window(layout("x2 f1 m4 f9"), 3)) == "2-7");
  CHECK(range(find_lowest_window(layout("f20 | f1 x1 m3 | f2"), 3)) == "102-105");
}

TEST_CASE("a large request goes to the end of a stretch that is away from a large input") {
  const auto edge_in = [](const std::string& text) {
    const auto segments = layout(text);
    const auto edge = find_edge(segments, 8);
    return edge ? range(edge->window) + (edge->is_upper ? " upper" : " lower") : "none";
  };
  CHECK(edge_in("x8 m2 f10 m3 m5") == "20-28 upper");
  CHECK(edge_in("x1 m2 f10 m3 m5") == "1-13 lower");
  CHECK(edge_in("f30 x1 f9") == "31-40 lower");
}

TEST_CASE("the emptiest segments are cleared for a flush, and none that has a fixed block") {
  const auto segments = layout("m4 | f9 x1 | f3 m1 | f2 | f2");
  const auto ranges = [&](int bytes) {
    std::string text;
    for (const Window window : find_releasable(segments, bytes)) text += range(window) + " ";
    return text;
  };
  CHECK(ranges(1) == "300-302 400-402 ");
  CHECK(ranges(5) == "300-302 400-402 200-204 ");
  CHECK(ranges(13).empty());
}
