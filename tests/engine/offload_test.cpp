#include <catch2/catch.hpp>

#include "engine/simulation.h"
#include "training_trace.h"

namespace dtr::engine::testing {
namespace {

constexpr auto kCompleted = SimulationResult::Status::kOk;
constexpr Bytes kWeight = 10'000;
constexpr int kLayers = 20;
constexpr Nanos kLayerCost = 1'000'000'000;

// Each step reads the weights in order and back again, and writes them if they are trained.
Trace trace_with_weights(int steps, bool trained) {
  TraceBuilder builder;
  std::vector<ValueId> weights(kLayers);
  for (ValueId& weight : weights) weight = builder.offloadable(kWeight);
  for (int step = 0; step < steps; ++step) {
    builder.add(Event::Kind::kStep);
    for (const ValueId weight : weights) builder.call({weight}, 0, kLayerCost);
    builder.add(Event::Kind::kBackward);
    for (int i = kLayers; i-- > 0;) {
      builder.call({weights[i]}, 0, kLayerCost);
      if (trained) builder.trace.back().written = {weights[i]};
    }
  }
  return builder.trace;
}

}  // namespace

TEST_CASE("a constant is stored again only after it has been written") {
  const SimulationOptions options{
      .limit = 5 * kWeight, .policy = GENERATE("online", "plan", "lru"), .link = {kWeight}};
  const SimulationResult frozen = simulate(trace_with_weights(4, false), options);
  REQUIRE(frozen.status == kCompleted);
  CHECK(frozen.offloaded_bytes <= kLayers * kWeight);
  CHECK(simulate(trace_with_weights(4, true), options).offloaded_bytes >=
        4 * kWeight * (kLayers - 5));
}

TEST_CASE("constants fit only as far as the link holds them") {
  const Trace trace = trace_with_weights(2, false);
  const auto status = [&](const Link& link) {
    return simulate(trace, {.limit = 5 * kWeight, .link = link}).status;
  };
  CHECK(status({}) == SimulationResult::Status::kOutOfMemory);
  CHECK(status({kWeight, 14 * kWeight}) == SimulationResult::Status::kOutOfMemory);
  CHECK(status({kWeight, kLayers * kWeight}) == kCompleted);
}

TEST_CASE("transfers are hidden from the second step on, with a plan or without") {
  const std::string_view policy = GENERATE("online", "lru", "plan", "auto");
  const bool trained = GENERATE(false, true);
  CAPTURE(policy, trained);
  const auto run = [&](int steps) {
    return simulate(
        trace_with_weights(steps, trained),
        {.limit = 16 * kWeight, .policy = policy, .foresight = false, .link = {2 * kWeight}});
  };
  const SimulationResult longer = run(12);
  REQUIRE(longer.status == kCompleted);
  CHECK(longer.evictions >= 48);                               // Four in each step.
  const Nanos unhidden = 8 * Link{2 * kWeight}.time(kWeight);  // Four fetches in each direction.
  CHECK((longer.transfer_wait - run(2).transfer_wait) / 10 < unhidden / 8);
}

TEST_CASE("a plan hides transfers where there is no room to fetch far ahead") {
  const Trace trace = trace_with_weights(12, true);
  const auto wait = [&](std::string_view policy) {
    return simulate(
               trace,
               {.limit = 6 * kWeight, .policy = policy, .foresight = false, .link = {2 * kWeight}})
        .transfer_wait;
  };
  // Each step fetches 14 weights twice, and stores as many.
  const Nanos unhidden = Link{2 * kWeight}.time(kWeight) * 12 * 3 * 14;
  CHECK(wait("plan") < unhidden / 3);
  CHECK(wait("auto") < unhidden / 2);
  CHECK(wait("plan") < wait("online"));
}

TEST_CASE("without a plan, results are kept whose replays would have to fetch their weights") {
  TraceBuilder builder;
  std::vector<ValueId> weights(kLayers);
  for (ValueId& weight : weights) weight = builder.offloadable(kWeight);
  builder.add(Event::Kind::kStep);
  std::vector<ValueId> results{builder.call({}, kWeight / 10, 1000)};
  for (const ValueId weight : weights) {
    results.push_back(builder.call({results.back(), weight}, kWeight / 10, 1000));
  }
  builder.add(Event::Kind::kBackward);
  for (int i = kLayers; i-- > 0;) builder.call({weights[i], results[i]}, 0, 1000);
  const SimulationResult result =
      simulate(builder.trace, {.limit = 5 * kWeight, .policy = "online", .link = {kWeight}});
  REQUIRE(result.status == kCompleted);
  CHECK(result.recomputed_ops <= 1);
}

TEST_CASE("waits for weights that only replays read count as thrashing") {
  const auto status = [](bool replays) {
    TraceBuilder builder;
    std::vector<ValueId> weights(kLayers);
    for (ValueId& weight : weights) weight = builder.offloadable(kWeight);
    std::vector<ValueId> results{builder.call({}, 10, 1)};
    for (const ValueId weight : weights)
      results.push_back(builder.call({results.back(), weight}, 10, 1));
    for (int i = kLayers; i-- > 0;) {
      for (int j = 0; replays && j <= i; ++j) builder.add(Event::Kind::kEvict, results[j]);
      builder.call({weights[i], results[i]}, 0, 1);
    }
    return simulate(builder.trace, {.limit = 3 * kWeight,
                                    .policy = "online",
                                    .max_slowdown = 3,
                                    .link = {kWeight},
                                    .waits_are_slowdown = false})
        .status;
  };
  CHECK(status(false) == kCompleted);
  CHECK(status(true) == SimulationResult::Status::kThrashed);
}

TEST_CASE("a plan offloads results only where that is quicker than recomputing them") {
  const Trace trace = training_trace({{}});
  const Bytes limit = simulate(trace, {}).peak_bytes / GENERATE(2, 3);
  const auto run = [&](Bytes bytes_per_second) {
    return simulate(trace, {.limit = limit, .policy = "plan", .link = {bytes_per_second}});
  };
  const SimulationResult recomputing = run(0);
  REQUIRE(recomputing.status == kCompleted);
  for (const Bytes speed : {1'000, 30'000, 300'000, 3'000'000}) {
    CHECK(run(speed).lost_time() <= recomputing.lost_time());
  }
  CHECK(run(1'000).offloaded_bytes == 0);
  CHECK(run(3'000'000).lost_time() < recomputing.lost_time() / 4);
}

}  // namespace dtr::engine::testing
