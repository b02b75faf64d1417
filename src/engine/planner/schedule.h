// A step with replays added, and the memory that it takes.
//
// Note [Schedules]
// Each moment has a batch of runs: its replays in the order of their first runs, then the moment
// itself. A run touches its inputs and outputs. An item holds memory from each run of its producer
// to the last touch before the next such run. So the replays alone say what is evicted and when.
// For a = f(x), b = g(a), c = h(b), and a backward pass that reads c, b and then a:
//
//     moment     0   1   2   3       4       5
//     runs       f   g   h   read c  read b  read a      a holds memory from 0 to 5.
//     or         f   g   h   read c  read b  f, read a   From 0 to 1, and again in 5.
//
// The second costs one run of f, and lowers the peak at moment 2 by the size of a. The planner adds
// and removes such replays until the peak fits, as cheaply as it can find.
#pragma once

#include <compare>
#include <vector>

#include "engine/planner/step.h"

namespace dtr::engine::planner {

// The run of moment `op` in the batch of `moment`.
struct Position {
  Index moment = 0;
  Index op = 0;

  bool is_replay() const { return op != moment; }
  std::span<const Index> inputs(const Step& step) const {
    return is_replay() ? step.inputs_of_replay(op) : step.inputs_of(op);
  }
  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 takes the implied 0 for a pointer.
  friend auto operator<=>(const Position&, const Position&) = default;
};

class Schedule {
 public:
  struct Run {
    Index op;
    Bytes change;     // Of the items' memory, from before the run to after it.
    Bytes allocates;  // On top of what is held before the run.
  };
  // The touches of an item on both sides of a position. Null if there is none.
  struct Around {
    const Position* before;
    const Position* after;
  };

  explicit Schedule(const Step& step);

  const Step& step() const { return step_; }
  // Of the replays, with one nanosecond more for each so that none is free.
  Nanos cost() const { return cost_; }
  std::span<const Run> batch(Index moment) const { return batches_[moment]; }
  std::span<const Position> touches(Index item) const { return touches_[item]; }
  Around around(Index item, Position position) const;
  bool contains(Position position) const;
  std::vector<Position> replays() const;
  // Whether the item is needed after `position`, before its producer runs again.
  bool is_held_after(Index item, Position position) const;

  void insert(Position replay);
  // Whether the outputs can stay in memory from their previous touch instead.
  bool can_remove(Position replay) const;
  // Also removes the replays that served only this one.
  void remove(Position replay);
  // Whether the replay is there and nothing reads what it makes.
  bool is_unused(Position replay) const;

  // Changes can be undone back to a mark, until they are committed.
  std::size_t mark() const { return journal_.size(); }
  void undo(std::size_t mark);
  void commit() { journal_.clear(); }

  Bytes peak();
  // Calls visit(moment, peak of its batch) for each moment that passes `level`, in order.
  template <typename Visit>
  void for_moments_above(Bytes level, Visit visit) {
    refresh();
    descend(1, level, 0, visit);
  }
  // The run at which a batch peaks, as of the last call of the two above. kNone: before all runs.
  Index peak_op(Index moment) const { return peak_ops_[moment]; }

  // Counts elementary steps, of a few nanoseconds each. A deterministic stand-in for a clock.
  std::int64_t work() const { return work_; }
  void add_work(std::int64_t work) const { work_ += work; }

 private:
  // A span of moments, relative to the memory at its start.
  struct Node {
    Bytes change = 0;
    Bytes peak = std::numeric_limits<Bytes>::min() / 2;

    bool operator==(const Node&) const = default;
  };
  struct Edit {
    Position position;
    bool inserted;
  };

  template <typename Visit>
  void descend(Index node, Bytes level, Bytes start, Visit& visit) {
    ++work_;
    if (start + tree_[node].peak <= level) return;
    if (node >= leaves_) return visit(node - leaves_, start + tree_[node].peak);
    const Index left = 2 * node;
    descend(left, level, start, visit);
    descend(left + 1, level, start + tree_[left].change, visit);
  }

  void link(Position position);
  void unlink(Position position);
  void add_touch(Index item, Position position);
  void remove_touch(Index item, Position position);
  void count_end(Index item, std::size_t touch, int sign);
  Run& edit_run(Position position);
  void set_dirty(Index moment);
  void refresh();

  const Step& step_;
  Nanos cost_ = 0;
  std::vector<std::vector<Run>> batches_;
  std::vector<std::vector<Position>> touches_;
  std::vector<Edit> journal_;
  std::vector<Position> doubtful_;  // Replays that may have lost their last reader.
  Index leaves_;
  std::vector<Node> tree_;
  std::vector<Index> peak_ops_;
  std::vector<Index> dirty_;
  std::vector<char> is_dirty_;
  mutable std::int64_t work_ = 0;
};

}  // namespace dtr::engine::planner
