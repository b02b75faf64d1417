// The two moves of planning: add replays until a schedule fits, and remove those it can spare.
#pragma once

#include <random>
#include <vector>

#include "engine/planner/gap_splitter.h"

namespace dtr::engine::planner {

class Search {
 public:
  explicit Search(Schedule& schedule)
      : schedule_(schedule), prices_(schedule), splitter_(schedule, prices_) {}

  struct Bounds {
    std::int64_t work;
    Nanos cost = kForever;
    int stalls = 0;    // How often to try again, with more weight on what does not fit.
    double noise = 0;  // Each gap's ratio is raised by a random share, up to this.
    int focus = 0;     // The power for Prices::focus; none if 0.
  };

  // Splits gaps, those that remove the most excess for their cost first. False if it gives up.
  bool shrink(Bytes target, const Bounds& bounds);
  // Removes replays, those that cost the most for their memory first, where the target allows.
  void relax(Bytes target);

  // Below `count`.
  std::size_t draw(std::size_t count) { return generator_() % count; }

 private:
  struct Candidate {
    double ratio;  // With the handicap.
    double handicap;
    Gap gap;
    bool quoted = false;
    double rate = 0;  // Of its best quote.
  };

  void collect_candidates(double noise);
  void push(const Candidate& candidate);
  Candidate pop();
  void find_rate(Candidate& candidate);
  double try_split(Candidate& candidate, double excess);

  Schedule& schedule_;
  Prices prices_;
  GapSplitter splitter_;
  std::vector<Candidate> candidates_;  // A heap.
  std::mt19937_64 generator_;          // The standard fixes the sequence from the default seed.
};

}  // namespace dtr::engine::planner
