#include "engine/sizes.h"

#include <catch2/catch.hpp>

using dtr::engine::format_size;
using dtr::engine::parse_size;

TEST_CASE("sizes are read with decimal and binary units") {
  CHECK(parse_size("123") == 123);
  CHECK(parse_size("2GiB") == 2LL << 30);
  CHECK(parse_size(" 512 MB ") == 512'000'000);
  CHECK(parse_size("1.5g") == 3LL << 29);
  CHECK(parse_size("4.35mb") == 4'350'000);
  CHECK(parse_size("1e3") == 1000);
}

TEST_CASE("malformed sizes are refused") {
  for (const char* text : {"", "GiB", "-1", "-0", "2 gigs", "nan", "inf", "1e30", "1,5g", "2g2"}) {
    CAPTURE(text);
    CHECK_FALSE(parse_size(text));
  }
}

TEST_CASE("sizes print in the largest unit that fits") {
  CHECK(format_size(1023) == "1023 B");
  CHECK(format_size(3LL << 29) == "1.50 GiB");
}
