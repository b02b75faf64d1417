// Remembers the last few kinds of step and their plans, and decides when planning pays.
#pragma once

#include <list>
#include <optional>

#include "engine/planner/best_plan.h"

namespace dtr::engine::planner {

struct KnownStep {
  std::uint64_t id = 0;
  Step step;
  int sightings = 0;
  std::uint64_t successor = 0;  // The id of the step that last came next.

  // All below holds for this limit and link.
  Bytes limit = 0;
  Link link;
  Nanos online_cost = kForever;  // The time that it lost when it last ran without a plan.
  Nanos credit = 0;              // What the next attempt would have saved since the last.
  std::optional<Effort> effort;  // Of the last attempt, unless the step has drifted since.
  std::optional<Plan> plan;
  bool has_overrun = false;  // A plan has cost more than it said, and was made again for that.
  int drifting_steps = 0;    // In a row, whose costs differ from those that the plan was made for.
  int patience = 2;          // How many of those it takes to plan again.

  // Running without it may show that it is, as the first steps' costs are only estimates.
  bool has_useful_plan() const { return plan && plan->cost < online_cost; }
};

class KnownSteps {
 public:
  // Unless `thrifty`, a step is planned fully once it has been seen.
  explicit KnownSteps(bool thrifty) : thrifty_(thrifty) {}

  // How a step went.
  struct Outcome {
    Bytes limit = 0;
    Nanos lost_time = 0;
    bool evicted = false;
    bool began_with_plan = false;
    std::uint64_t completed_plan = 0;  // The id of the step whose plan it followed to the end.
    Link link;
  };
  void learn(const Step& step, const Outcome& outcome);

  // The step that most likely begins like this, or null. Valid until learn().
  KnownStep* predict(std::uint64_t signature, Bytes untracked, Bytes limit, const Link& link);
  bool should_plan(const KnownStep& known) const;
  void plan(KnownStep& known) const;

 private:
  static void review_plan(KnownStep& known, const Step& step, const Outcome& outcome);
  KnownStep& add(const Step& step);
  Effort next_effort(const KnownStep& known) const;

  bool thrifty_;
  std::list<KnownStep> steps_;  // The latest first.
  std::uint64_t last_id_ = 0;
};

}  // namespace dtr::engine::planner
