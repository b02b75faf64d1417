// A step that has been seen, with its plan, and the account that says when planning it pays.
#pragma once

#include <optional>

#include "engine/planner/best_plan.h"

namespace dtr::engine::planner {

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

// Whether a plan for one of these limits is a good guide under the other.
bool is_near_limit(Bytes a, Bytes b);
// How badly a plan suits a step that has made so many times the bytes of the plan's own.
double misfit_of_scale(double scale);
inline double scale_of(Bytes made, Bytes made_by_guide) {
  return static_cast<double>(made + 1) / static_cast<double>(made_by_guide + 1);
}

class KnownStep {
 public:
  // Unless `thrifty`, it is planned fully at the first chance, if no other step's plan serves it.
  KnownStep(std::uint64_t id, Step step, Bytes limit, const Link& link, bool thrifty)
      : id_(id), step_(std::move(step)), thrifty_(thrifty), limit_(limit), link_(link) {}

  std::uint64_t id() const { return id_; }
  const Step& step() const { return step_; }
  Bytes limit() const { return limit_; }
  const Link& link() const { return link_; }
  // Null unless it has a plan that beats running without one.
  const Plan* useful_plan() const {
    return plan_ && plan_->cost < online_cost_ ? &*plan_ : nullptr;
  }

  // Under a limit that is far off, or another link, the same calls are another known step.
  bool runs_under(Bytes limit, const Link& link) const {
    return link_ == link && is_near_limit(limit_, limit);
  }
  // The plan serves until there is a better. REQUIRES: it runs under the new limit.
  void adjust_limit(Bytes limit);
  // Inherits the planning credit of a step of the same structure, so that a new size or new
  // optimizer state does not reset it. From another limit or link, only the sightings count.
  void inherit_from(KnownStep& alike);
  bool has_credit() const { return credit_ > 0; }
  // Its first search for transfers must then be paid for in full; see is_link_due.
  void refuse_advance() { gets_advance_ = false; }

  // It has run again, as `step`: under its own plan or none, or else under that of `guide`.
  void review(const Step& step, const Outcome& outcome);
  void review_guided(const Step& step, const Outcome& outcome, const KnownStep& guide);
  // Some step has followed this one's plan to the end.
  void review_as_guide(const Step& step, const Outcome& outcome);

  bool should_plan() const;
  void plan();

 private:
  // A plan that offloads is on trial against what came before it.
  struct Trial {
    std::optional<Plan> old_plan;
    Nanos old_cost = kForever;
    // A plan's first step is not judged, as it begins with the constants that the old plan left.
    bool has_run_once = false;
  };

  void count_sighting(const Outcome& outcome);
  bool awaits_link() const { return link_.is_open() && !has_tried_link_; }
  bool is_link_due() const;
  Effort next_effort() const;

  std::uint64_t id_;
  Step step_;
  bool thrifty_;
  bool gets_advance_ = true;
  int sightings_ = 0;  // Of steps with its structure.

  // All below holds for this limit and link.
  Bytes limit_ = 0;
  Link link_;
  Nanos online_cost_ = kForever;  // The time that it lost when it last ran without a plan.
  Nanos last_cost_ = kForever;    // The same, with a plan or without.
  // The time that planning again would have saved so far. It starts once this would pay for it.
  Nanos credit_ = 0;
  std::optional<Effort> effort_;  // Of the last attempt, unless the step has drifted since.
  std::optional<Plan> plan_;
  std::optional<Trial> trial_;
  bool has_only_followed_ = false;  // It has run just once, and under another step's plan.
  bool has_tried_link_ = false;     // Whether any attempt has searched for transfers.
  bool has_failed_trial_ = false;   // Later plans then leave the link out.
  bool has_tried_in_vain_ = false;  // The last plan for a step of its structure was of no use.
  bool has_overrun_ = false;  // A plan has cost more than it said, or was made for another limit.
  int drifting_steps_ = 0;    // In a row, whose costs differ from those that the plan was made for.
  int patience_ = 2;          // How many of those it takes to plan again.
};

}  // namespace dtr::engine::planner
