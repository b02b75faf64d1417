// Remembers the last few steps and their plans, and decides when planning pays.
//
// Note [Steps of other sizes]
// Most batches never repeat a shape, but their operators come in the same order. So steps are
// matched by their structure, which leaves out all sizes, and a plan guides any step that is near
// its own in the bytes that it has made so far:
//
//     1,000 tokens   # Planned, once planning pays.
//     930 tokens     # Follows that plan, and leaves out each replay that it has no need of.
//     600 tokens     # Too far from it. Steps like this soon earn a plan of their own.
//
// A step may change its guide as it goes, since its size and its structure show only by and by.
#pragma once

#include <list>
#include <optional>

#include "engine/planner/best_plan.h"

namespace dtr::engine::planner {

struct KnownStep {
  std::uint64_t id = 0;
  Step step;
  int sightings = 0;            // Of steps with its structure.
  std::uint64_t successor = 0;  // The id of the step that last came next.
  std::uint64_t last_use = 0;   // The number of the last step that was like it, or followed it.

  // All below holds for this limit and link.
  Bytes limit = 0;
  Link link;
  Nanos online_cost = kForever;  // The time that it lost when it last ran without a plan.
  Nanos credit = 0;              // What the next attempt would have saved since the last.
  std::optional<Effort> effort;  // Of the last attempt, unless the step has drifted since.
  std::optional<Plan> plan;
  bool has_tried_link = false;     // Whether any attempt has searched for transfers.
  bool has_tried_in_vain = false;  // The last plan for a step of its structure was of no use.
  bool has_overrun = false;  // A plan has cost more than it said, or was made for another limit.
  int drifting_steps = 0;    // In a row, whose costs differ from those that the plan was made for.
  int patience = 2;          // How many of those it takes to plan again.
  Nanos last_cost = kForever;  // The time that it lost when it last ran.

  // A plan that offloads is on trial against what came before it.
  struct Trial {
    std::optional<Plan> old_plan;
    Nanos old_cost = kForever;
    bool is_settled = false;  // Its first step finds the wrong constants in memory.
  };
  std::optional<Trial> trial;
  bool has_failed_trial = false;  // Later plans leave the link out.

  // Running without it may show that it is, as the first steps' costs are only estimates.
  bool has_useful_plan() const { return plan && plan->cost < online_cost; }
};

// Whether a plan for one of these limits is a good guide under the other.
bool is_near_limit(Bytes a, Bytes b);

class KnownSteps {
 public:
  // Unless `thrifty`, a step is planned fully once it has been seen.
  explicit KnownSteps(bool thrifty) : thrifty_(thrifty) {}

  // How a step went.
  struct Outcome {
    Bytes limit = 0;
    Nanos lost_time = 0;
    bool evicted = false;
    bool had_plan = false;
    std::uint64_t completed_plan = 0;  // The id of the step whose plan it followed to the end.
    Link link;
    Nanos wait = 0;  // The part of the lost time that was for transfers.
  };
  void learn(const Step& step, const Outcome& outcome);

  // Comes before a step's first moment. Makes the plans that are due, and returns how many.
  int begin_step(const Progress& progress, Bytes limit, const Link& link);
  // The step whose plan suits best from here on, or null. It is valid until learn().
  const KnownStep* find_guide(const Progress& progress, const KnownStep* present) const;

 private:
  KnownStep* predict(const Progress& progress);
  std::optional<double> misfit(const KnownStep& known, const Progress& progress) const;
  KnownStep& find_or_add(const Step& step, const Outcome& outcome);
  KnownStep& add(const Step& step);
  static void review_trial(KnownStep& guide, const Step& step, Nanos cost);
  static void review_plan(KnownStep& known, const Step& step, const Outcome& outcome);
  static void review_guide(KnownStep& known, const KnownStep& guide, bool has_repeated, Nanos cost);
  bool should_plan(const KnownStep& known) const;
  void plan(KnownStep& known) const;
  Effort next_effort(const KnownStep& known) const;

  bool thrifty_;
  std::list<KnownStep> steps_;  // The latest first.
  std::uint64_t last_id_ = 0;
  std::uint64_t learned_steps_ = 0;

  // Of the step that is running.
  Bytes limit_ = 0;
  Link link_;
  std::uint64_t predicted_ = 0;
};

}  // namespace dtr::engine::planner
