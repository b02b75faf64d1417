#include "transfer/free_ranges.h"

#include <catch2/catch.hpp>

namespace dtr::transfer {

TEST_CASE("free ranges merge with both neighbours, and the shortest that fits is taken") {
  FreeRanges ranges;
  ranges.add(0, 10);
  ranges.add(20, 10);
  ranges.add(40, 5);
  CHECK(!ranges.take(11));
  CHECK(ranges.take(4) == 40);
  ranges.add(10, 10);
  CHECK(ranges.take(25) == 0);
  CHECK(ranges.take_tail(29) == 29);
  CHECK(ranges.take_tail(30) == 25);
  CHECK(ranges.take(1) == 44);
  CHECK(!ranges.take(1));
}

}  // namespace dtr::transfer
