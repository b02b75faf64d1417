// `plan` and `auto`: follow a plan for a step that is known, and act as `online` otherwise.
#include <algorithm>
#include <chrono>
#include <utility>

#include "engine/planner/follower.h"
#include "engine/planner/known_steps.h"
#include "engine/planner/recorder.h"
#include "engine/policies/online.h"
#include "engine/simulation.h"

namespace dtr::engine {
namespace {

// After this many steps under a limit that none has reached, `auto` stops recording until one does.
// The second step is the first with optimizer state.
constexpr int kCalmSteps = 2;

class Planned final : public OnlinePolicy {
 public:
  explicit Planned(bool thrifty) : thrifty_(thrifty), steps_(thrifty) { set_reads_trace(true); }

  Value* offer() override { return follower_.following() ? follower_.victim() : nullptr; }

  void foresee(const Trace& trace, Bytes limit, const Link& link) override {
    if (thrifty_ || limit == kNoLimit) return;
    recorder_.start({}, 0);
    simulate(trace, {.policy = "online", .observer = &recorder_});
    const planner::Step* step = recorder_.finish();
    if (step == nullptr) return;
    planner::KnownStep best{.step = *step};
    Nanos least_lost = kForever;
    const auto consider = [&](std::optional<planner::Plan> plan) {
      if (!plan) return;
      planner::KnownStep whole{.step = *step, .plan = std::move(plan)};
      auto trial = std::make_unique<Planned>(false);
      trial->run_only(whole);
      const SimulationResult result =
          simulate(trace, {.limit = limit, .link = link}, std::move(trial));
      if (result.status != SimulationResult::Status::kOk || result.lost_time() >= least_lost)
        return;
      if (!beats_online(result, trace, limit, link)) return;
      least_lost = result.lost_time();
      best = std::move(whole);
    };
    consider(planner::make_best_plan(*step, limit, {}, planner::Effort::kFull));
    if (link.is_open())
      consider(planner::make_best_plan(*step, limit, link, planner::Effort::kFull));
    run_only(best);
  }

  void prepare(std::uint64_t signature) override {
    if (!recorder_.recording()) return;
    if (recorder_.moments() == 0) choose_plan(signature);
    // Until something is evicted, the planned replays would serve nothing.
    if (follower_.following()) follower_.prepare(signature, /*with_replays=*/has_evicted());
  }

  std::optional<Way> planned_way(std::uint64_t signature) const override {
    return follower_.following() ? follower_.way(signature) : std::nullopt;
  }

  bool keeps(const Value& value) const override {
    return follower_.following() && follower_.keeps(value);
  }

  bool spares(const Value& value) const override {
    return follower_.following() && has_evicted() && follower_.has_dropped(value);
  }

  void on_event(const Event& event) override {
    OnlinePolicy::on_event(event);
    if (event.kind == Event::Kind::kStep && !foreseen_) return next_step();
    if (!recorder_.recording()) return;
    const planner::Index moments = recorder_.moments();
    const bool takes_out = event.kind == Event::Kind::kPin || event.kind == Event::Kind::kKeep ||
                           event.kind == Event::Kind::kHandOver;
    if (moments == 0 && takes_out) choose_plan(0);
    recorder_.on_event(event);
    if (!follower_.following()) return;
    if (!recorder_.recording() || engine().limit() != outcome_.limit) {
      follower_.stop();
    } else if (recorder_.moments() > moments) {
      follower_.advance(recorder_.hash());
    }
  }

  void on_created(Value& value) override {
    if (follower_.following()) follower_.on_created(value);
  }

  void on_destroyed(Value& value) override {
    if (follower_.following()) follower_.on_destroyed(value);
  }

  void on_evictable(Value& value, bool evictable) override {
    OnlinePolicy::on_evictable(value, evictable);
    if (evictable && follower_.following()) follower_.on_evictable(value);
  }

  void on_offloadable(Value& value) override {
    if (follower_.following()) follower_.on_evictable(value);
  }

 private:
  bool has_evicted() const { return engine().counters().evictions > start_.evictions; }

  void run_only(const planner::KnownStep& step) {
    foreseen_ = step;
    recorder_.start({}, 0);
  }

  static bool beats_online(const SimulationResult& planned, const Trace& trace, Bytes limit,
                           const Link& link) {
    const double slowdown = 1 + static_cast<double>(planned.lost_time()) /
                                    static_cast<double>(std::max<Nanos>(planned.base_cost, 1));
    return simulate(trace,
                    {.limit = limit, .policy = "online", .max_slowdown = slowdown, .link = link})
               .status != SimulationResult::Status::kOk;
  }

  void choose_plan(std::uint64_t signature) {
    follower_.stop();
    outcome_ = {.limit = engine().limit(), .link = engine().link()};
    if (outcome_.limit == kNoLimit) return recorder_.stop();
    planner::KnownStep* known = foreseen_ ? &*foreseen_
                                          : steps_.predict(signature, engine().untracked_bytes(),
                                                           outcome_.limit, outcome_.link);
    if (known == nullptr) return;
    if (!foreseen_ && steps_.should_plan(*known)) {
      const auto start = std::chrono::steady_clock::now();
      steps_.plan(*known);
      engine().add_search_time(
          std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count());
    }
    if (!known->plan || !known->has_useful_plan()) return;
    follower_.start(engine(), known->step, *known->plan);
    outcome_.began_with_plan = true;
    outcome_.completed_plan = known->id;
  }

  void next_step() {
    if (!follower_.following()) outcome_.completed_plan = 0;
    follower_.stop();
    const Counters& counters = engine().counters();
    if (const planner::Step* step = recorder_.finish()) {
      outcome_.lost_time = counters.lost_time() - start_.lost_time();
      outcome_.evicted = has_evicted();
      steps_.learn(*step, outcome_);
    }
    needed_ = needed_ || has_evicted();
    const bool same_limit = std::exchange(last_limit_, engine().limit()) == engine().limit();
    calm_steps_ = same_limit ? std::min(calm_steps_ + 1, kCalmSteps) : 0;
    start_ = counters;
    set_reads_trace(!thrifty_ || needed_ || calm_steps_ < kCalmSteps);
    if (reads_trace()) recorder_.start(engine().values(), engine().untracked_bytes());
  }

  bool thrifty_;
  planner::Recorder recorder_;
  planner::KnownSteps steps_;
  planner::Follower follower_;
  std::optional<planner::KnownStep> foreseen_;  // A simulation's whole trace, as one step.
  planner::KnownSteps::Outcome outcome_;
  Bytes last_limit_ = -1;
  int calm_steps_ = 0;
  bool needed_ = false;  // Whether any step has evicted.
  Counters start_;       // Of this step.
};

}  // namespace

std::unique_ptr<Policy> make_auto() { return std::make_unique<Planned>(true); }
std::unique_ptr<Policy> make_plan() { return std::make_unique<Planned>(false); }

}  // namespace dtr::engine
