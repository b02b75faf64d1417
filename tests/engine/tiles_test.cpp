#include <catch2/catch.hpp>

#include "engine/simulation.h"
#include "training_trace.h"

namespace dtr::engine::testing {
namespace {

constexpr Bytes kLogits = 80'000;
constexpr Bytes kActivation = 5'000;
constexpr int kDepth = 24;
constexpr Nanos kUnit = 1'000'000;

// Layers of varied cost, a head, and a loss that holds three tensors of the logits' size.
Trace trace_with_a_loss(int steps, bool has_rows = true, Nanos cost_of_rows = kUnit) {
  TraceBuilder builder;
  const auto by_rows = [&](std::vector<ValueId> inputs, Bytes bytes) {
    const ValueId result = builder.call(std::move(inputs), bytes, cost_of_rows);
    if (has_rows)
      builder.trace.back().call.rows = {kLogits / 8, bytes, std::max<Bytes>(bytes, 1), bytes > 0};
    return result;
  };
  for (int step = 0; step < steps; ++step) {
    builder.add(Event::Kind::kStep);
    std::vector<ValueId> saved{builder.call({}, kActivation, kUnit)};
    for (int layer = 1; layer < kDepth; ++layer) {
      saved.push_back(builder.call({saved.back()}, kActivation, (1 + layer % 5 * 7) * kUnit));
    }
    const ValueId logits = builder.call({saved.back()}, kLogits, 100 * kUnit);
    const ValueId scores = by_rows({logits}, kLogits);
    builder.add(Event::Kind::kRelease, logits);
    by_rows({scores}, 0);
    builder.add(Event::Kind::kBackward);
    const ValueId outer = by_rows({}, kLogits);
    const ValueId inner = by_rows({outer, scores}, kLogits);
    builder.add(Event::Kind::kRelease, outer);
    builder.add(Event::Kind::kRelease, scores);
    builder.call({inner}, 0, 100 * kUnit);
    builder.add(Event::Kind::kRelease, inner);
    for (; !saved.empty(); saved.pop_back()) {
      builder.call({saved.back()}, 0, 10 * kUnit);
      builder.add(Event::Kind::kRelease, saved.back());
    }
  }
  return builder.trace;
}

}  // namespace

TEST_CASE("by rows a loss needs room for its logits just once") {
  const SimulationOptions options{.limit = 3 * kLogits / 2,
                                  .policy = GENERATE("online", "plan", "auto", "lru", "dtr")};
  const SimulationResult result = simulate(trace_with_a_loss(3), options);
  CHECK(result.status == SimulationResult::Status::kOk);
  CHECK(result.tiled_ops > 0);
  CHECK(simulate(trace_with_a_loss(3, false), options).status ==
        SimulationResult::Status::kOutOfMemory);
}

TEST_CASE("every limit above the least is met, and with room nothing is tiled") {
  const Trace trace = trace_with_a_loss(1);
  const Bytes peak = simulate(trace, {}).peak_bytes;
  const std::string_view policy = GENERATE("online", "plan");
  for (Bytes limit = 3 * kLogits / 2; limit < peak; limit += kLogits / 16) {
    CHECK(simulate(trace, {.limit = limit, .policy = policy}).status ==
          SimulationResult::Status::kOk);
  }
  CHECK(simulate(trace, {.limit = peak, .policy = policy}).tiled_ops == 0);
}

TEST_CASE("a loss that a plan runs whole is tiled in a step that has less room") {
  Trace trace = trace_with_a_loss(3, true, /*cost_of_rows=*/10'000 * kUnit);
  const SimulationOptions options{
      .limit = 3 * kLogits + 12 * kActivation, .policy = "plan", .foresight = false};
  const SimulationResult roomy = simulate(trace, options);
  REQUIRE(roomy.planned_steps == 2);
  const std::ptrdiff_t after_first_call = std::ssize(trace) / 3 * 2 + 2;
  trace.insert(trace.begin() + after_first_call,
               {.kind = Event::Kind::kUntracked, .bytes = kLogits});
  const SimulationResult tight = simulate(trace, options);
  CHECK(tight.status == SimulationResult::Status::kOk);
  CHECK(tight.tiled_ops > roomy.tiled_ops);
}

TEST_CASE("a plan tiles a loss that fits, where that is quicker than recomputing layers") {
  const auto run = [](std::string_view policy) {
    return simulate(trace_with_a_loss(6),
                    {.limit = 4 * kLogits + kActivation, .policy = policy, .foresight = false});
  };
  const SimulationResult planned = run("plan");
  CHECK(planned.tiled_ops > 0);
  CHECK(planned.recompute_cost < run("online").recompute_cost / 2);
}

}  // namespace dtr::engine::testing
