#include "cost/calibration.h"

#include <catch2/catch.hpp>

namespace dtr::cost {
namespace {

using Bound = Estimate::Bound;

void time_thrice(Calibration& calibration, const Calibration::Sample& sample, engine::Nanos time) {
  for (const engine::Nanos pause : {0, 1'000'000, 0}) {
    REQUIRE(calibration.wants_timing(sample.family));
    calibration.expect_timing(sample.family);
    calibration.add_timing(sample, time + pause);
  }
}

}  // namespace

TEST_CASE("three timings give the costs of a whole family, whatever one pause adds") {
  Calibration calibration;
  time_thrice(calibration, {1, {200'000, Bound::kByTraffic}}, 50'000);
  CHECK(calibration.is_timed(1));
  CHECK_FALSE(calibration.wants_timing(1));
  CHECK(calibration.cost_of({1, {120'000, Bound::kByTraffic}}) == 30'000);
}

TEST_CASE("a family without timings is corrected as others of its kind were") {
  Calibration calibration;
  time_thrice(calibration, {1, {200'000, Bound::kByHalfArithmetic}}, 100'000);
  time_thrice(calibration, {2, {10'000, Bound::kByHalfArithmetic}}, 9'000'000);  // Misjudged.
  CHECK(calibration.cost_of({3, {80'000, Bound::kByHalfArithmetic}}) == 40'000);
  CHECK(calibration.cost_of({3, {80'000, Bound::kByTraffic}}) == 80'000);
}

}  // namespace dtr::cost
