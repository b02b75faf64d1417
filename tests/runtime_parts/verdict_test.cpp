#include "runtime/verdict.h"

#include <catch2/catch.hpp>

namespace dtr::runtime {

TEST_CASE("a tally names the largest amounts that a user can act on") {
  VerdictTally tally;
  tally.add(Verdict::kRecorded, 1 << 30);
  tally.add(Verdict::kGradient, 1 << 30);
  CHECK(tally.summarize().empty());
  tally.add(Verdict::kPaused, 1 << 20);
  tally.add(Verdict::kCustomOperator, 1 << 20);
  tally.add(Verdict::kCustomOperator, 1 << 20);
  CHECK(tally.summarize() == "2.00 MiB (custom operator), 1.00 MiB (paused)");
  CHECK(describe(Verdict::kConcurrentWrite) == "input written meanwhile");
}

}  // namespace dtr::runtime
