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
Trace trace_with_a_loss(int steps, bool has_rows = true, Nanos cost_of_rows = kUnit,
                        int readers_that_wait = 0) {
  TraceBuilder builder;
  const auto by_rows = [&](std::vector<ValueId> inputs, Bytes bytes) {
    const ValueId result = builder.call(std::move(inputs), bytes, cost_of_rows);
    if (has_rows) {
      builder.trace.back().call.rows = {.scratch_bytes = kLogits / 8,
                                        .result_bytes = bytes,
                                        .whole_bytes = std::max<Bytes>(bytes, 1),
                                        .may_be_born_evicted = bytes > 0};
    }
    return result;
  };
  const auto may_split = [&](const RowInfo& rows) {
    builder.trace.back().call.split = {.wide_bytes = kLogits,
                                       .plain_bytes = 2 * rows.result_bytes,
                                       .row_bytes = kLogits / 1000,
                                       .most_rows = 64,
                                       .rows = rows};
  };
  for (int step = 0; step < steps; ++step) {
    builder.add(Event::Kind::kStep);
    std::vector<ValueId> saved{builder.call({}, kActivation, kUnit)};
    for (int layer = 1; layer < kDepth; ++layer) {
      saved.push_back(builder.call({saved.back()}, kActivation, (1 + layer % 5 * 7) * kUnit));
    }
    const ValueId logits = builder.call({saved.back()}, kLogits, 100 * kUnit);
    may_split({.result_bytes = kLogits, .whole_bytes = kLogits, .may_be_born_evicted = true});
    const ValueId scores = by_rows({logits}, kLogits);
    builder.add(Event::Kind::kRelease, logits);
    by_rows({scores}, 0);
    builder.add(Event::Kind::kBackward);
    const ValueId outer = by_rows({}, kLogits);
    const ValueId inner = by_rows({outer, scores}, kLogits);
    builder.add(Event::Kind::kRelease, outer);
    builder.add(Event::Kind::kRelease, scores);
    std::vector<ValueId> gradients;
    for (int reader = 0; reader < readers_that_wait; ++reader) {
      gradients.push_back(builder.call({inner}, 1, 100 * kUnit));
      may_split({.whole_bytes = 1, .narrow_bytes = 1, .may_be_born_evicted = true, .waits = true});
    }
    if (readers_that_wait == 0) builder.call({inner}, 0, 100 * kUnit);
    builder.add(Event::Kind::kRelease, inner);
    for (const ValueId gradient : gradients) builder.add(Event::Kind::kKeep, gradient);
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

TEST_CASE("split products need no room for the logits, and are split only without room") {
  const Trace trace = trace_with_a_loss(3, true, kUnit, /*readers_that_wait=*/2);
  const std::string_view policy = GENERATE("online", "plan", "auto");
  const auto run = [&](Bytes limit) {
    return simulate(split_calls(trace, limit), {.limit = limit, .policy = policy});
  };
  const Bytes peak = simulate(trace, {}).peak_bytes;
  CHECK(simulate(trace, {.limit = kLogits}).status == SimulationResult::Status::kOutOfMemory);
  for (Bytes limit = kLogits; limit < peak; limit += kLogits / 8)
    CHECK(run(limit).status == SimulationResult::Status::kOk);
  CHECK(run(kLogits).split_ops == 3 * std::int64_t{3});
  CHECK(run(peak).split_ops == 0);
}

TEST_CASE("the readers of a split product's gradient share its tiles") {
  const auto recomputed = [](int readers) {
    const Bytes limit = kDepth * kActivation + kLogits / 2;
    return simulate(split_calls(trace_with_a_loss(1, true, kUnit, readers), limit),
                    {.limit = limit, .policy = "online"})
        .recomputed_ops;
  };
  CHECK(recomputed(3) == recomputed(1) + 2);
}

TEST_CASE("a chain whose sources do not fit together makes their sums whole first") {
  TraceBuilder builder;
  const auto by_rows = [&](std::vector<ValueId> inputs, Bytes bytes) {
    const ValueId result = builder.call(std::move(inputs), bytes, kUnit);
    builder.trace.back().call.rows = {.scratch_bytes = kLogits / 16,
                                      .result_bytes = bytes,
                                      .whole_bytes = bytes,
                                      .may_be_born_evicted = bytes > 0};
    return result;
  };
  std::vector<ValueId> sums;
  for (int sum = 0; sum < 2; ++sum) {
    const std::vector parts{builder.call({}, kLogits, kUnit), builder.call({}, kLogits, kUnit)};
    sums.push_back(by_rows(parts, kLogits));
    for (const ValueId part : parts) builder.add(Event::Kind::kRelease, part);
  }
  for (const ValueId sum : sums) builder.add(Event::Kind::kEvict, sum);
  by_rows(sums, 0);
  CHECK(simulate(builder.trace, {.limit = 7 * kLogits / 2, .policy = "online"}).status ==
        SimulationResult::Status::kOk);
}

}  // namespace dtr::engine::testing
