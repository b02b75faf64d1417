#include <catch2/catch.hpp>
#include <vector>

#include "engine/arena.h"
#include "engine/short_vector.h"

TEST_CASE("a short vector keeps its elements when it outgrows its own room") {
  dtr::engine::ShortVector<int, 2> numbers;
  std::vector<int> expected;
  for (int i = 0; i < 100; ++i) {
    numbers.push_back(i);
    expected.push_back(i);
    if (i % 3 == 0) {
      numbers.pop_back();
      expected.pop_back();
    }
    REQUIRE(std::vector<int>(numbers.begin(), numbers.end()) == expected);
  }
}

TEST_CASE("objects in an arena do not overlap, also after it has emptied and shrunk") {
  dtr::engine::Arena<std::size_t> arena;
  for (int round = 0; round < 2; ++round) {
    std::vector<std::size_t*> objects(50'000);
    const auto make = [&](std::size_t i) { objects[i] = new (arena.allocate()) std::size_t(i); };
    for (std::size_t i = 0; i < objects.size(); ++i) make(i);
    for (std::size_t i = 0; i < objects.size(); i += 3) arena.destroy(objects[i]);
    for (std::size_t i = 0; i < objects.size(); i += 3) make(i);
    std::size_t intact = 0;
    for (std::size_t i = 0; i < objects.size(); ++i) {
      intact += *objects[i] == i ? 1 : 0;
      arena.destroy(objects[i]);
    }
    CHECK(intact == objects.size());
  }
}
