// Remembers the last few steps, and finds the plan that suits the one that is running.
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

#include "engine/planner/known_step.h"

namespace dtr::engine::planner {

class KnownSteps {
 public:
  // Unless `thrifty`, a step is planned fully once it has been seen.
  explicit KnownSteps(bool thrifty) : thrifty_(thrifty) {}

  void learn(const Step& step, const Outcome& outcome);

  // Comes before a step's first moment. Makes the plans that are due, and returns how many.
  int begin_step(const Progress& progress, Bytes limit, const Link& link);
  // The step whose plan suits best from here on, or null. It is valid until learn().
  const KnownStep* find_guide(const Progress& progress, const KnownStep* present) const;

 private:
  struct Entry {
    KnownStep known;
    std::uint64_t last_use = 0;   // The number of the last step that was like it, or followed it.
    std::uint64_t successor = 0;  // The id of the step that last came next.
  };

  Entry* find(std::uint64_t id);
  KnownStep* predict(const Progress& progress);
  std::optional<double> misfit(const KnownStep& known, const Progress& progress) const;
  Entry& find_or_add(const Step& step, const Outcome& outcome);
  Entry& add(Step step, Bytes limit, const Link& link, KnownStep* alike);

  bool thrifty_;
  std::list<Entry> entries_;  // The latest first.
  std::uint64_t last_id_ = 0;
  std::uint64_t learned_steps_ = 0;

  // Of the step that is running.
  Bytes limit_ = 0;
  Link link_;
  std::uint64_t predicted_ = 0;
};

}  // namespace dtr::engine::planner
