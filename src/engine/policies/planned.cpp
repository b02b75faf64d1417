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

// `auto` records this many steps under any new limit. The second is the first with optimizer state.
constexpr int kTrialSteps = 2;
// After those it records only while a plan could save more than recording takes on the host.
constexpr Nanos kRecordingTimeOfAMoment = 2'000;
constexpr Nanos kPartsThatAPlanCouldSave = 3;
// A step's lost time fades by this part with each later step, so that rare large ones still count.
constexpr Nanos kFadingParts = 16;
// Joining a plan takes a pass over all values, so a step may do that only so often.
constexpr int kMostGuides = 8;

// A simulation's whole trace, as one step.
struct Foreseen {
  planner::Step step;
  std::optional<planner::Plan> plan;
};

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
    Foreseen best{.step = *step};
    Nanos least_lost = kForever;
    const auto consider = [&](std::optional<planner::Plan> plan) {
      if (!plan) return;
      Foreseen whole{.step = *step, .plan = std::move(plan)};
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

  void prepare(std::string_view name) override {
    if (!recorder_.recording()) return;
    choose_plan(name);
    // Until something is evicted, the planned replays would serve nothing.
    if (follower_.following()) follower_.prepare(name, /*with_replays=*/has_evicted());
  }

  std::optional<Way> planned_way(std::string_view name) const override {
    return follower_.following() ? follower_.way(name) : std::nullopt;
  }

  bool plans_transfers() const override { return follower_.has_transfers(); }

  bool retains(const Value& value) const override {
    return follower_.following() && follower_.retains(value);
  }

  bool spares(const Value& value) const override {
    return follower_.following() && has_evicted() && follower_.has_dropped(value);
  }

  void on_event(const Event& event) override {
    OnlinePolicy::on_event(event);
    if (event.kind == Event::Kind::kStep && !foreseen_) return next_step();
    if (!recorder_.recording()) return;
    const planner::Index moments = recorder_.moments();
    const bool takes_out = event.kind == Event::Kind::kAnchor || event.kind == Event::Kind::kKeep ||
                           event.kind == Event::Kind::kHandOver;
    if (moments == 0 && takes_out) choose_plan({});
    recorder_.on_event(event);
    if (!follower_.following()) return;
    if (!recorder_.recording() || !planner::is_near_limit(engine().limit(), outcome_.limit)) {
      return follower_.stop();
    }
    if (recorder_.moments() == moments) return;
    ++guided_moments_;
    follower_.advance(recorder_.hash());
    if (follower_.following() && follower_.is_through()) {
      if (!std::exchange(is_counted_, true)) engine().count_planned_step();
      outcome_.completed_plan = guide_ != nullptr ? guide_->id() : 0;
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

  void run_only(const Foreseen& step) {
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

  void make_due_plans(const planner::Progress& progress) {
    outcome_ = {.limit = engine().limit(), .link = engine().link()};
    if (outcome_.limit == kNoLimit) return recorder_.stop();
    if (foreseen_) {
      if (foreseen_->plan) follower_.start(engine(), foreseen_->step, *foreseen_->plan, recorder_);
      return;
    }
    const auto start = std::chrono::steady_clock::now();
    if (steps_.begin_step(progress, outcome_.limit, outcome_.link) == 0) return;
    engine().add_search_time(
        std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count());
  }

  // See Note [Steps of other sizes].
  void choose_plan(std::string_view next) {
    const planner::Progress progress = recorder_.progress(next);
    if (progress.moments == 0) {
      follower_.stop();
      make_due_plans(progress);
    }
    if (foreseen_ || !recorder_.recording() || guides_ == kMostGuides ||
        !planner::is_near_limit(engine().limit(), outcome_.limit)) {
      return;
    }
    const planner::KnownStep* present = follower_.following() ? guide_ : nullptr;
    const planner::KnownStep* best = steps_.find_guide(progress, present);
    // What was prepared for may never come, so an unexpected name alone does not end a plan.
    const bool is_undecided = best == nullptr && present != nullptr && !follower_.expects(next);
    if (best != present && !is_undecided) follow(best);
  }

  void follow(const planner::KnownStep* guide) {
    follower_.stop();
    guide_ = guide;
    if (guide == nullptr) return;
    follower_.start(engine(), guide->step(), *guide->useful_plan(), recorder_);
    ++guides_;
  }

  void next_step() {
    follower_.stop();
    // A guide that was dropped within the first few calls has not shaped the step.
    outcome_.had_plan = guided_moments_ > recorder_.moments() / 8;
    guides_ = guided_moments_ = 0;
    is_counted_ = false;
    const Counters& counters = engine().counters();
    if (const planner::Step* step = recorder_.finish()) {
      outcome_.lost_time = counters.lost_time() - start_.lost_time();
      outcome_.wait = counters.transfer_wait - start_.transfer_wait;
      outcome_.evicted = has_evicted();
      steps_.learn(*step, outcome_);
      recording_time_ = kRecordingTimeOfAMoment * step->size();
    }
    recent_loss_ = std::max(counters.lost_time() - start_.lost_time(),
                            recent_loss_ - recent_loss_ / kFadingParts);
    const bool same_limit = std::exchange(last_limit_, engine().limit()) == engine().limit();
    steps_at_limit_ = same_limit ? std::min(steps_at_limit_ + 1, kTrialSteps) : 0;
    start_ = counters;
    set_reads_trace(!thrifty_ || steps_at_limit_ < kTrialSteps || outcome_.had_plan ||
                    recent_loss_ / kPartsThatAPlanCouldSave > recording_time_);
    if (reads_trace())
      recorder_.start(engine().values(), engine().untracked_bytes(), engine().limit());
  }

  bool thrifty_;
  planner::Recorder recorder_;
  planner::KnownSteps steps_;
  planner::Follower follower_;
  std::optional<Foreseen> foreseen_;
  planner::Outcome outcome_;
  Bytes last_limit_ = -1;
  int steps_at_limit_ = 0;
  Nanos recording_time_ = 0;  // Of the last step that was recorded.
  Nanos recent_loss_ = 0;

  // Of this step.
  Counters start_;
  const planner::KnownStep* guide_ = nullptr;  // While the follower is following.
  int guides_ = 0;
  planner::Index guided_moments_ = 0;
  bool is_counted_ = false;
};

}  // namespace

std::unique_ptr<AttachedPolicy> make_auto() { return std::make_unique<Planned>(true); }
std::unique_ptr<AttachedPolicy> make_plan() { return std::make_unique<Planned>(false); }

}  // namespace dtr::engine
