#include "engine/planner/planner.h"

#include <catch2/catch.hpp>
#include <numeric>

#include "engine/planner/known_steps.h"
#include "engine/planner/recorder.h"
#include "engine/simulation.h"
#include "training_trace.h"

namespace dtr::engine::testing {
namespace {

using Kind = Event::Kind;
using Status = SimulationResult::Status;
using Costs = std::vector<Nanos>;

constexpr Bytes kLimit = 30'000;

planner::Step record(const Trace& trace) {
  planner::Recorder recorder;
  recorder.start({}, 0);
  simulate(trace, {.observer = &recorder});
  return *recorder.finish();
}

planner::Progress start_of(const planner::Step& step) {
  return {.first_untracked = step.first_untracked, .next = "op"};
}

// The recomputation in each step, with the policy acting as it does in a real run.
Costs trace_costs(std::string_view policy, const Trace& trace) {
  struct Meter final : Probe, Observer {
    void on_event(const Event& event) override {
      if (event.kind == Kind::kStep) costs.push_back(0);
    }
    void on_run(const CallInfo& call, Bytes /*peak*/, bool replayed) override {
      if (replayed) costs.back() += call.cost;
    }
    void on_residency(std::string_view /*producer*/, Bytes /*change*/) override {}
    Costs costs;
  } meter;
  const SimulationResult result = simulate(
      trace,
      {.limit = kLimit, .policy = policy, .probe = &meter, .observer = &meter, .foresight = false});
  REQUIRE(result.status == Status::kOk);
  return meter.costs;
}

Costs step_costs(std::string_view policy, const std::vector<StepShape>& steps) {
  return trace_costs(policy, training_trace(steps));
}

Nanos online_cost(const StepShape& step) { return step_costs("online", {step}).front(); }

// An encoder and a decoder with skip connections. Its peak is narrow, at the widest join.
Trace u_shaped_trace(int levels) {
  TraceBuilder builder;
  std::vector<std::pair<ValueId, Bytes>> saved;
  const auto save = [&](std::vector<ValueId> inputs, Bytes bytes, Nanos cost) {
    return saved.emplace_back(builder.call(std::move(inputs), bytes, cost), bytes).first;
  };
  ValueId last = save({}, 100, 1'000'000);
  const auto add_block = [&](Bytes bytes) {
    for (int layer = 0; layer < 2; ++layer) {
      last = save({last}, bytes, 60 * bytes);
      last = save({last}, bytes, 13 * bytes);
    }
  };
  std::vector<ValueId> skips;
  for (int level = levels; level-- > 0;) {
    add_block(Bytes{100} << level);
    skips.push_back(last);
  }
  for (int level = 1; level < levels; ++level) {
    const Bytes bytes = Bytes{100} << level;
    const ValueId enlarged = builder.call({last}, bytes, 18 * bytes);
    last = save({skips[levels - 1 - level], enlarged}, 2 * bytes, 18 * bytes);
    builder.add(Kind::kRelease, enlarged);
    add_block(bytes);
  }
  for (; !saved.empty(); saved.pop_back()) {
    const auto [value, bytes] = saved.back();
    builder.call({value}, 0, 100 * bytes);
    builder.trace.back().call.allocations = {bytes};
    builder.add(Kind::kRelease, value);
  }
  return builder.trace;
}

}  // namespace

TEST_CASE("a plan drops what is cheapest, not what is oldest") {
  TraceBuilder builder;
  const ValueId costly = builder.call({}, 10, 1000);
  const ValueId cheap = builder.call({}, 10, 900);
  builder.call({costly}, 0, 1);
  builder.call({}, 0, 1'000'000);
  builder.call({cheap}, 0, 1);
  builder.add(Kind::kRelease, builder.call({}, 10, 1));
  builder.call({costly, cheap}, 0, 1);
  CHECK(simulate(builder.trace, {.limit = 20, .policy = "online"}).recompute_cost == 1000);
  CHECK(simulate(builder.trace, {.limit = 20, .policy = "plan"}).recompute_cost == 900);
}

TEST_CASE("a plan holds a released value that is smaller than its results") {
  TraceBuilder builder;
  const ValueId seed = builder.call({}, 1, 1000);
  const ValueId large = builder.call({seed}, 10, 1);
  builder.add(Kind::kRelease, seed);
  builder.add(Kind::kRelease, builder.call({}, 10, 1));
  builder.call({large}, 0, 1);
  CHECK(simulate(builder.trace, {.limit = 11, .policy = "plan"}).recompute_cost == 1);
}

TEST_CASE("a plan costs what it says, and no more than online") {
  const Trace trace = training_trace({{}});
  const Bytes limit = GENERATE(13'000, 16'000, 22'000, 30'000, 45'000, 60'000);
  CAPTURE(limit);
  const auto plan = planner::make_plan(record(trace), limit, planner::Effort::kFull);
  REQUIRE(plan);
  const auto cost = plan ? plan->cost : 0;
  const SimulationResult planned = simulate(trace, {.limit = limit, .policy = "plan"});
  CHECK(planned.status == Status::kOk);
  CHECK(planned.recompute_cost == cost);
  CHECK(cost > 0);
  const SimulationResult online = simulate(trace, {.limit = limit, .policy = "online"});
  if (online.status == Status::kOk) CHECK(cost <= online.recompute_cost);
}

TEST_CASE("more memory does not make the plan for a narrow peak dearer") {
  const Trace trace = u_shaped_trace(GENERATE(4, 5));
  const Bytes peak = simulate(trace, {}).peak_bytes;
  Nanos least = kForever;
  for (int percent = 48; percent <= 58; percent += 2) {
    CAPTURE(percent);
    const SimulationResult run = simulate(trace, {.limit = peak * percent / 100, .policy = "plan"});
    REQUIRE(run.status == Status::kOk);
    CHECK(run.recompute_cost <= least);
    least = std::min(least, run.recompute_cost);
  }
}

TEST_CASE("there is no plan for a limit below what one operator needs") {
  CHECK_FALSE(planner::make_plan(record(training_trace({{}})), 5000, planner::Effort::kFull));
}

TEST_CASE("in a real run, plan takes over after one step and auto after two") {
  const Nanos online = online_cost({});
  const Costs plan = step_costs("plan", {{}, {}, {}});
  CHECK(plan[1] < online);
  CHECK(plan == Costs{online, plan[1], plan[1]});
  const Costs automatic = step_costs("auto", {{}, {}, {}});
  CHECK(automatic[2] < online);
  CHECK(automatic == Costs{online, online, automatic[2]});
}

TEST_CASE("a plan stands while nothing real changes") {
  // Returns how many plans were made in 100 steps, whose costs `change` may alter.
  const auto count_plans = [](const auto& change, Nanos overrun = 0) {
    const planner::Step base = record(training_trace({{.unit = 100'000'000}}));
    planner::KnownSteps steps(/*thrifty=*/true);
    int plans = 0;
    for (int round = 0; round < 100; ++round) {
      planner::Step step = base;
      for (planner::Index i = 0; i < step.size(); ++i) change(step.moments[i].cost, round, i);
      planner::Outcome outcome{kLimit, 1'000'000'000'000, /*evicted=*/true};
      const planner::Progress start = start_of(step);
      plans += steps.begin_step(start, kLimit, {});
      if (const auto* known = steps.find_guide(start, nullptr)) {
        outcome = {kLimit, overrun, true, /*had_plan=*/true, known->id()};
        for (const auto& action : known->useful_plan()->actions) {
          if (action.position.is_replay())
            outcome.lost_time += step.moments[action.position.op].cost;
        }
      }
      steps.learn(step, outcome);
    }
    return plans;
  };
  const auto no_change = [](Nanos& /*cost*/, int /*round*/, int /*moment*/) {};
  const int quick_and_full = 2;
  CHECK(count_plans(no_change) == quick_and_full);
  // The whole machine gets slower and faster; and one step in ten is disturbed.
  CHECK(count_plans([](Nanos& cost, int round, int) { cost *= 1 + round / 7 % 3; }) ==
        quick_and_full);
  CHECK(count_plans([](Nanos& cost, int round, int i) {
          cost *= round % 10 == 9 ? 1 + i % 5 : 1;
        }) == quick_and_full);
  // Some operators get slower for good.
  CHECK(count_plans([](Nanos& cost, int round, int i) { cost *= round > 50 ? 1 + i % 5 : 1; }) ==
        2 * quick_and_full);
  // Every step recomputes more than any plan says.
  CHECK(count_plans(no_change, 10'000'000'000) <= 2 * quick_and_full);
}

TEST_CASE("auto does not plan steps that are too quick to repay it") {
  const StepShape quick{.unit = 1000};
  CHECK(step_costs("auto", std::vector(10, quick)) == Costs(10, online_cost(quick)));
}

TEST_CASE("auto stops recording steps that lose little, and plans again once they lose much") {
  const StepShape quick{.unit = 1000};
  std::vector<StepShape> steps(400, quick);  // Together they would repay a plan.
  steps.insert(steps.end(), 5, StepShape{});
  const Costs costs = step_costs("auto", steps);
  CHECK(costs[399] == online_cost(quick));
  CHECK(costs.back() < online_cost({}));
}

TEST_CASE("auto keeps a plan for each of the steps that alternate") {
  const StepShape first;
  const StepShape second =
      GENERATE(StepShape{.width = 1200}, StepShape{.blocks = 15}, StepShape{.untracked = 6000});
  const Costs costs = step_costs("auto", {first, second, first, second, first, second});
  CHECK(costs[4] < online_cost(first));
  CHECK(costs[5] < online_cost(second));
}

TEST_CASE("auto acts as online in a step that it has not seen") {
  const StepShape other{.width = 1200};
  const Costs costs = step_costs("auto", {{}, {}, {}, other, {}});
  CHECK(costs[3] == online_cost(other));
  CHECK(costs[4] == costs[2]);
}

TEST_CASE("a plan guides steps that differ only in their sizes") {
  std::vector<StepShape> steps;
  for (const Bytes width : {1000, 990, 940, 1010, 870, 960, 820, 1040, 905}) {
    steps.push_back({.width = width, .unit = 1000 * width});
  }
  const SimulationResult result =
      simulate(training_trace(steps), {.limit = kLimit, .foresight = false});
  CHECK(result.planned_steps == std::ssize(steps) - 2);
  const Costs costs = step_costs("auto", steps);
  const Costs online = step_costs("online", steps);
  CHECK(std::reduce(costs.begin(), costs.end()) <= std::reduce(online.begin(), online.end()));
  CHECK(costs[6] < costs[3] * 820 / 1010);  // The smallest leaves replays out.
}

TEST_CASE("steps of widely varying sizes come to have a few plans") {
  std::vector<StepShape> steps(60);
  for (Bytes i = 0; i < 60; ++i) steps[i].width = 600 + i * 389 % 1200;
  const auto planned = [&](std::size_t count) {
    const Trace trace = training_trace({steps.begin(), steps.begin() + std::ptrdiff_t(count)});
    return simulate(trace, {.limit = kLimit, .foresight = false}).planned_steps;
  };
  CHECK(planned(60) - planned(30) == 30);
}

TEST_CASE("a step whose size shows only late changes to the plan that suits it") {
  const auto with_same_start = [](const std::vector<StepShape>& steps) {
    Trace trace = training_trace(steps);
    for (std::size_t i = 0; i < trace.size(); ++i) {
      if (trace[i].kind != Kind::kStep) continue;
      for (const std::size_t call : {i + 2, i + 3}) trace[call].results[0].bytes = 1000;
    }
    return trace;
  };
  const StepShape narrow{.width = 700};
  const StepShape wide{.width = 1400};
  const Costs costs = trace_costs(
      "auto", with_same_start({narrow, narrow, narrow, wide, wide, wide, narrow, narrow, wide}));
  CHECK(costs[6] == costs[2]);
  CHECK(costs[8] == costs[5]);
}

TEST_CASE("a plan outlasts a small change of the limit") {
  const planner::Step step = record(training_trace({{.unit = 100'000'000}}));
  const planner::Progress start = start_of(step);
  planner::KnownSteps steps(/*thrifty=*/true);
  for (int round = 0; round < 2; ++round) steps.learn(step, {kLimit, kForever / 2, true});
  REQUIRE(steps.begin_step(start, kLimit, {}) == 1);
  steps.begin_step(start, kLimit - kLimit / 50, {});
  CHECK(steps.find_guide(start, nullptr) != nullptr);
  steps.begin_step(start, kLimit / 2, {});
  CHECK(steps.find_guide(start, nullptr) == nullptr);
}

TEST_CASE("a plan is kept when the search for a new one finds none") {
  const planner::Step step = record(training_trace({{.unit = 100'000'000}}));
  const planner::Progress start = start_of(step);
  const auto just_below = [](Bytes limit) { return limit - limit / 50; };
  Bytes lowest = kLimit;
  while (planner::make_best_plan(step, just_below(lowest), {}, planner::Effort::kFull)) {
    lowest = just_below(lowest);
  }
  planner::KnownSteps steps(/*thrifty=*/false);
  steps.learn(step, {lowest, kForever / 2, true});
  REQUIRE(steps.begin_step(start, lowest, {}) == 1);
  REQUIRE(steps.begin_step(start, just_below(lowest), {}) == 1);
  CHECK(steps.find_guide(start, nullptr) != nullptr);
}

TEST_CASE("limits that take turns each keep their plan") {
  const planner::Step step = record(training_trace({{.unit = 100'000'000}}));
  const planner::Progress start = start_of(step);
  planner::KnownSteps steps(/*thrifty=*/GENERATE(true, false));
  for (int round = 0; round < 6; ++round) {
    for (const Bytes limit : {kLimit, kLimit + kLimit / 4}) {
      const int plans = steps.begin_step(start, limit, {});
      const planner::KnownStep* guide = steps.find_guide(start, nullptr);
      if (round >= 4) {
        CHECK(plans == 0);
        REQUIRE(guide != nullptr);
        CHECK(guide->limit() == limit);
      }
      steps.learn(step, {limit, kForever / 16, true});
    }
  }
}

TEST_CASE("plans for a limit that is gone make way for new ones") {
  std::vector<planner::Step> kinds;
  for (int kind = 0; kind < 8; ++kind) {
    kinds.push_back(record(training_trace({{.unit = 100'000'000}})));
    kinds.back().first_hash = kinds.back().moments.back().hash = kind;
  }
  planner::KnownSteps steps(/*thrifty=*/true);
  for (const Bytes limit : {kLimit, kLimit + kLimit / 4}) {
    int guided = 0;
    for (int round = 0; round < 12; ++round) {
      guided = 0;
      for (const planner::Step& step : kinds) {
        planner::Progress start{.first_untracked = step.first_untracked, .next = "op"};
        start.hash = step.first_hash;
        steps.begin_step(start, limit, {});
        guided += steps.find_guide(start, nullptr) != nullptr ? 1 : 0;
        steps.learn(step, {limit, kForever / 64, true});
      }
    }
    CHECK(guided == 8);
  }
}

TEST_CASE("a plan that offloads is given up if its steps turn out slower") {
  const planner::Step step = record(training_trace({{.unit = 100'000'000}}));
  const planner::Progress start = start_of(step);
  const Link link{100'000};
  constexpr Nanos kOnline = 100'000'000'000;
  const bool is_slower = GENERATE(false, true);
  planner::KnownSteps steps(/*thrifty=*/true);
  steps.learn(step, {.limit = kLimit, .lost_time = kOnline, .evicted = true, .link = link});
  const auto guide_that_offloads = [&]() -> std::uint64_t {
    steps.begin_step(start, kLimit, link);
    const planner::KnownStep* guide = steps.find_guide(start, nullptr);
    return guide != nullptr && !guide->useful_plan()->transfers.empty() ? guide->id() : 0;
  };
  const std::uint64_t guide = guide_that_offloads();
  REQUIRE(guide != 0);
  const Nanos lost = is_slower ? 2 * kOnline : kOnline / 100;
  steps.learn(step, {kLimit, lost, true, true, guide, link, /*wait=*/lost});
  CHECK((guide_that_offloads() == 0) == is_slower);
}

TEST_CASE("plan makes no plan for a new size that another plan has served, until it comes again") {
  planner::KnownSteps steps(/*thrifty=*/false);
  const auto plans_after = [&](Bytes width, std::uint64_t guide) {
    const planner::Step step = record(training_trace({{.width = width}}));
    steps.learn(step, {kLimit, kForever / 2, true, guide != 0, guide});
    return steps.begin_step(start_of(step), kLimit, {});
  };
  REQUIRE(plans_after(1000, 0) == 1);
  const std::uint64_t guide =
      steps.find_guide(start_of(record(training_trace({{}}))), nullptr)->id();
  for (const Bytes width : {990, 940, 870}) CHECK(plans_after(width, guide) == 0);
  CHECK(plans_after(870, guide) == 1);
}

TEST_CASE("only the first structures are searched for transfers before they have paid for it") {
  const Link link{100'000};
  planner::KnownSteps steps(/*thrifty=*/true);
  // Each sighting earns a third of the search's time.
  const auto is_searched_after = [&](int blocks) {
    const planner::Step step = record(training_trace({{.blocks = blocks, .unit = 1000}}));
    const Nanos wait = planner::planning_time(step, link, planner::Effort::kQuick) * 7 / 10;
    steps.learn(step, {kLimit, wait, true, false, 0, link, wait});
    return steps.begin_step(start_of(step), kLimit, link) > 0;
  };
  CHECK(is_searched_after(12));
  CHECK(is_searched_after(13));
  CHECK_FALSE(is_searched_after(14));
}

TEST_CASE("steps of ever new sizes do not push out a rare structure that is earning a plan") {
  const planner::Step rare = record(training_trace({{.blocks = 13}}));
  planner::KnownSteps steps(/*thrifty=*/true);
  steps.learn(rare, {kLimit, kForever / 4, true});
  for (Bytes width = 900; width < 920; ++width)
    steps.learn(record(training_trace({{.width = width}})), {kLimit, 1000, true});
  steps.learn(rare, {kLimit, kForever / 4, true});
  CHECK(steps.begin_step(start_of(rare), kLimit, {}) == 1);
}

TEST_CASE("a step keeps to a plan that offloads, once that is under way") {
  const Link link = GENERATE(Link(), Link{100'000});
  planner::KnownSteps steps(/*thrifty=*/false);
  const auto plan_for = [&](Bytes width) {
    const planner::Step step = record(training_trace({{.width = width, .unit = 100'000'000}}));
    steps.learn(step, {.limit = kLimit, .lost_time = kForever / 2, .evicted = true, .link = link});
    steps.begin_step(start_of(step), kLimit, link);
    return steps.find_guide(start_of(step), nullptr);
  };
  const planner::KnownStep* wide = plan_for(1000);
  const planner::KnownStep* narrow = plan_for(900);
  REQUIRE(wide->useful_plan()->transfers.empty() != link.is_open());
  const auto guide_after = [&](planner::Index moments) {
    const planner::Step& step = narrow->step();
    const planner::Moment& last = step.moments[moments - 1];
    return steps.find_guide({moments, last.hash, last.made, step.first_untracked, "op"}, wide);
  };
  CHECK(guide_after(1) == narrow);
  CHECK(guide_after(40) == (link.is_open() ? wide : narrow));
}

TEST_CASE("auto comes to plan a step that follows many which fit") {
  std::vector<StepShape> steps;
  for (int round = 0; round < 4; ++round) {
    steps.insert(steps.end(), 4, {.blocks = 2});
    steps.emplace_back();
  }
  const Nanos online = online_cost({});
  const Costs costs = step_costs("auto", steps);
  CHECK(costs[3] == 0);
  CHECK(costs[4] == online);
  CHECK(costs.back() < online);
}

TEST_CASE("a plan is given up where the step turns out longer or shorter") {
  const StepShape other{.blocks = GENERATE(8, 20)};
  CHECK(step_costs("auto", {{}, {}, {}, other})[3] < online_cost(other) * 3 / 2);
}

TEST_CASE("a plan replays nothing in a step that turns out to fit") {
  const StepShape step{.blocks = 4, .untracked = 20'000};
  Trace trace = training_trace({step, step, step});
  const std::ptrdiff_t after_first_call = std::ssize(trace) / 3 * 2 + 3;
  trace.insert(trace.begin() + after_first_call, {.kind = Kind::kUntracked, .bytes = 0});
  const Costs costs = trace_costs("plan", trace);
  CHECK(costs[1] > 0);
  CHECK(costs[2] == 0);
}

TEST_CASE("a plan allows for memory that appears after the first step") {
  const StepShape later{.untracked = 8000};
  CHECK(step_costs("plan", {{}, later})[1] == step_costs("plan", {later, later})[1]);
  CHECK(step_costs("auto", {{}, later, later})[2] < online_cost(later));
}

}  // namespace dtr::engine::testing
