#include "cost/call_statistics.h"

#include <catch2/catch.hpp>

TEST_CASE("a cost follows the typical time, and neither the first run nor an outlier") {
  dtr::cost::CallStatistics statistics;
  statistics.add_timing(1, 90'000);
  statistics.add_timing(1, 800);
  CHECK(statistics.find(1).cost == 800);
  for (int run = 0; run < 20; ++run) statistics.add_timing(1, 1000);
  CHECK(statistics.find(1).cost == Approx(1000).margin(5));
  statistics.add_timing(1, 1'000'000);
  CHECK(statistics.find(1).cost <= 1250);
}

TEST_CASE("replays correct a cost by a factor, which outlasts a change of the operator's speed") {
  dtr::cost::CallStatistics statistics;
  statistics.add_timing(1, 1000);
  CHECK(statistics.find(1).replay_cost() == 1000);
  for (int run = 0; run < 200; ++run) statistics.add_replay_timing(1, 1500);
  CHECK(statistics.find(1).replay_cost() == Approx(1500).margin(5));
  statistics.add_replay_timing(1, 1'000'000'000);
  CHECK(statistics.find(1).replay_cost() <= 1600);
  statistics.add_timing(1, 100);
  CHECK(statistics.find(1).replay_cost() == Approx(155).margin(5));
}
