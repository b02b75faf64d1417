#include "runtime/scope/slowdown_meter.h"

#include <catch2/catch.hpp>

namespace dtr::runtime {

TEST_CASE("a step's cost is estimated from its forward pass until it is known") {
  SlowdownMeter meter;
  meter.begin_step(1);
  meter.add_first_run(100, /*is_forward=*/true);
  CHECK(meter.plain_cost() == Approx(330));
  meter.add_first_run(400, /*is_forward=*/false);
  CHECK(meter.plain_cost() == Approx(550));

  meter.begin_step(10);
  meter.add_first_run(10, /*is_forward=*/true);
  CHECK(meter.plain_cost() == Approx(55));  // The last backward pass took four times its forward.
}

TEST_CASE("a wait is the step's own, until it turns out to have served only replays") {
  SlowdownMeter meter;
  meter.begin_step(1);
  meter.add_first_run(100, /*is_forward=*/false);
  meter.add_wait(900);
  CHECK(meter.plain_cost() == Approx(1100));
  CHECK(meter.lost() == 0);
  meter.blame_replays_for(600);
  CHECK(meter.plain_cost() == Approx(440));
  CHECK(meter.lost() == 600);
}

TEST_CASE("waits early in a step are judged once its cost is known") {
  SlowdownMeter meter;
  meter.begin_step(1);
  meter.add_first_run(100, /*is_forward=*/true);
  meter.add_first_run(200, /*is_forward=*/false);
  meter.begin_step(5);
  meter.add_first_run(1'000'000, /*is_forward=*/true);  // An evaluation excuses nothing.

  meter.begin_step(10);
  meter.add_first_run(1, /*is_forward=*/false);  // The optimizer.
  meter.add_first_run(10, /*is_forward=*/true);
  meter.add_replay(10, 7);
  meter.add_wait(350);
  meter.blame_replays_for(100);
  CHECK(meter.lost() == 7);
  meter.blame_replays_for(250);
  CHECK(meter.lost() == 57);
  meter.add_first_run(1, /*is_forward=*/false);
  CHECK(meter.lost() == 357);
}

TEST_CASE("the step in which a replayed operator first ran counts too") {
  SlowdownMeter meter;
  for (const std::uint64_t first : {1, 10, 20}) {
    meter.begin_step(first);
    meter.add_first_run(100, /*is_forward=*/true);
  }
  meter.add_replay(25, 7);
  CHECK(meter.plain_cost() == Approx(330));
  meter.add_replay(10, 7);
  CHECK(meter.plain_cost() == Approx(660));
  CHECK(meter.lost() == 14);
  meter.begin_step(30);
  CHECK(meter.plain_cost() + static_cast<double>(meter.lost()) == 0);
}

}  // namespace dtr::runtime
