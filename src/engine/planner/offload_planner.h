// Chooses how much a plan offloads, by trying a few amounts. See Note [Plans that offload].
#pragma once

#include <optional>

#include "engine/link.h"
#include "engine/planner/fetching_step.h"
#include "engine/planner/planner.h"

namespace dtr::engine::planner {

class OffloadSearch {
 public:
  static constexpr int kUsualAttempts = 10;

  // Makes a first attempt. The step must last as long as the search.
  OffloadSearch(const Step& step, Bytes limit, const Link& link);

  // Improves one thing at a time, as they hardly depend on each other.
  void refine(Effort effort);

  // The best so far. Empty if no attempt has fitted.
  const std::optional<Plan>& plan() const { return plan_; }
  // What its transfers take from the step even where they are hidden.
  Nanos toll() const { return plan_ ? cost_ - plan_->cost : 0; }

 private:
  struct Attempt {
    OffloadChoice choice;
    // The share of the spare memory that replays leave free, for fetching ahead and for stores.
    double headroom = 1.0 / 8;
  };

  void find_price(Effort effort);
  void find_staying_bytes();
  bool consider_price(double price);
  bool consider_staying(Bytes eighths_of_spare);
  bool consider_headroom(double headroom);
  bool consider(const Attempt& attempt, Effort effort = Effort::kRough);

  const Step& step_;
  Bytes limit_;
  Link link_;
  Bytes spare_;  // What the limit leaves at the tightest moment, if all constants leave.
  Attempt best_;
  std::optional<Plan> plan_;
  Nanos cost_ = kForever;
  Nanos last_wait_ = 0;  // Of the last attempt.
};

}  // namespace dtr::engine::planner
