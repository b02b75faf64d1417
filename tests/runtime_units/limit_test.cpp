#include "rig.h"
#include "runtime/diagnosis/advisor.h"
#include "runtime/diagnosis/census.h"
#include "runtime/limit/minimizer.h"
#include "runtime/scope/updates.h"

namespace dtr::runtime::testing {

TEST_CASE_METHOD(Rig,
                 "limiter: it evicts for an allocation, and refuses what nothing makes room for") {
  const at::Tensor x = filled(1);
  leave_room_for(2 * kBytes);
  const std::array results{doubled(x), doubled(x), doubled(x)};
  CHECK(engine.counters().evictions == 1);
  CHECK(read(results[0]) == 2);
  CHECK_THROWS_AS(filled(0, 3 * kElements), Refused);
  REQUIRE(refusals.errors.size() == 1);
  CHECK(refusals.errors[0].bytes == 3 * kBytes);
  CHECK(read(results[2]) == 2);
}

TEST_CASE_METHOD(Rig, "limiter: a lenient limit gives way, and warns once") {
  scope->settings.strict = false;
  leave_room_for(0);
  const std::array tensors{filled(1), filled(2)};
  CHECK((limiter.is_raised() && refusals.warnings.size() == 1 && refusals.errors.empty()));
}

TEST_CASE_METHOD(Rig, "limiter: an update is finished before it is refused") {
  leave_room_for(0);
  protect_update(/*runs_model=*/false);
  const at::Tensor state = filled(1);
  end_update();
  CHECK_THROWS_AS(limiter.refuse_after_update(), Refused);
  CHECK_FALSE(limiter.is_raised());
}

TEST_CASE(
    "small results: they are recorded once they take much of the room, while steps are pressed") {
  SmallResults small;
  const Bytes usual = small.min_bytes();
  small.begin_step(/*limit=*/6400, /*room=*/3200, /*was_pressed=*/false);
  small.add(100);
  CHECK(small.min_bytes() == usual);
  small.add(1);
  small.begin_step(6400, 3200, /*was_pressed=*/true);
  CHECK(small.min_bytes() < usual);
  small.begin_step(6400, 3200, /*was_pressed=*/false);
  CHECK(small.min_bytes() == usual);
}

TEST_CASE_METHOD(Rig, "minimizer: a chain needs room for one input and one result") {
  const at::Tensor x = filled(1);
  Minimizer minimizer;
  const Bytes resting = ledger.synchronize();
  minimizer.begin_step(engine);
  scopes.set_listener(&minimizer);
  std::vector<at::Tensor> chain{x};
  while (chain.size() < 20) chain.push_back(doubled(chain.back()));
  scopes.set_listener(nullptr);
  minimizer.end_step(/*max_slowdown=*/3);
  CHECK(minimizer.limit() >= resting + 2 * kBytes);
  CHECK(minimizer.limit() < (resting + 2 * kBytes) * 21 / 20);
}

TEST_CASE_METHOD(Rig, "census: it lists weights, activations that stay, and evictable ones") {
  Origins origins;
  Census census(engine, device, scopes, held, roles, origins);
  const at::Tensor weight = filled(1, 3 * kElements);
  const at::Tensor paused = filled(1, 2 * kElements);
  const at::Tensor y = doubled(weight);
  roles.note(*storage_of(weight)).is_weight = true;
  for (const at::Tensor& one : {weight, paused})
    origins.note(*storage_of(one)) = {.reason = Verdict::kPaused};
  const Snapshot now = census.take();
  std::map<std::string, Bytes> sums;
  for (const auto& holding : census.explain(now, now.in_use, *scope).holdings)
    sums[holding.kind + holding.reason] += holding.bytes;
  sums.erase("other");
  CHECK(sums == std::map<std::string, Bytes>{{"weights", 3 * kBytes},
                                             {"activationspaused", 2 * kBytes},
                                             {"activations", kBytes}});
}

TEST_CASE("advisor: it suggests no more than the device has, and else names what would help") {
  constexpr Bytes kGiB = Bytes{1} << 30;
  const Settings settings{.limit = 8 * kGiB};
  const Advisor::Means means{.settings = settings, .capacity = 24 * kGiB, .is_accelerator = true};
  CHECK(Advisor().advise({.least = 9 * kGiB, .likely = 90 * kGiB}, means).limit == 24 * kGiB);
  const auto advice =
      Advisor().advise({.least = 30 * kGiB, .likely = 40 * kGiB, .of_model = 28 * kGiB}, means);
  CHECK_FALSE(advice.limit);
  CHECK_THAT(advice.text,
             Catch::Contains("dtr.offload(model)") && !Catch::Contains("smaller batch"));
}

}  // namespace dtr::runtime::testing
