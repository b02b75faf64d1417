// Frees an item between two of its touches, by replaying its producer before the second.
#pragma once

#include <optional>
#include <vector>

#include "engine/planner/prices.h"
#include "engine/planner/schedule.h"

namespace dtr::engine::planner {

// The time for which an item is held from its previous touch to `use`.
struct Gap {
  Index item;
  Position use;
};

// Each missing input of a new replay is either held longer or replayed too. A quote makes those
// choices for one exchange rate between time and priced memory.
class GapSplitter {
 public:
  struct Quote {
    double cost = 0;
    double relief = 0;  // Priced memory that is freed.
    double burden = 0;  // Priced memory that is newly held.

    // Infinite if nothing is gained.
    double ratio() const;
  };

  GapSplitter(Schedule& schedule, const Prices& prices);

  // How many replays one quote may consider. This also bounds its recursion.
  void set_reach(int replays) { reach_ = replays; }

  // Whether the gap is still in the schedule, and reaches into an earlier batch.
  bool is_open(const Gap& gap) const;
  // Ignores the inputs, so it is rarely above the ratio of any quote.
  double optimistic_ratio(const Gap& gap) const;
  Quote quote(const Gap& gap, double rate);
  // Carries out the last quote.
  void apply();

 private:
  struct Replay {
    Index op;
    std::optional<Position> replaces;  // A run of the same operator that becomes needless.
  };

  double relief_at(Position position) const;
  std::optional<Position> idle_run(Position position) const;
  bool add_replay(Index op, std::optional<Position> replaces, double allowance);
  bool provide(Index item, Index reader, std::optional<Position> vacated, double allowance);
  void add_riders();
  double total() const { return quote_.cost + rate_ * quote_.burden; }

  struct Mark {
    Quote quote;
    std::size_t replays;
    std::size_t held;
  };
  Mark mark() const { return {quote_, replays_.size(), held_.size()}; }
  void undo(const Mark& mark);
  bool is_replayed(Index op) const;
  bool is_held(Index item) const;

  Schedule& schedule_;
  const Step& step_;
  const Prices& prices_;
  Index moment_ = 0;
  double rate_ = 0;
  int reach_ = 0;
  int visits_left_ = 0;
  Quote quote_;
  std::vector<Replay> replays_;
  std::vector<Index> held_;
  // Places in the two lists above, which mean nothing unless the list agrees.
  std::vector<std::size_t> replay_places_;
  std::vector<std::size_t> held_places_;
};

}  // namespace dtr::engine::planner
