#pragma once

#include <optional>
#include <vector>

#include "engine/planner/schedule.h"
#include "engine/tiled_run.h"

namespace dtr::engine::planner {

struct Plan {
  struct Action {
    Position position;
    Index end_dropped;  // In `dropped`; its range begins where the previous action's ends.
    Bytes peak = 0;     // The memory in use while it runs.
  };

  std::span<const Index> dropped_by(std::size_t action) const {
    return {dropped.begin() + (action > 0 ? actions[action - 1].end_dropped : 0),
            dropped.begin() + actions[action].end_dropped};
  }

  std::vector<Action> actions;  // Every run, in order.
  std::vector<Index> dropped;   // Items whose buffers are not needed after a run that touches them.
  Nanos cost = 0;               // Of the replays, `wait` and `tiling_cost`.

  std::vector<Way> ways;  // By moment. Empty if all run whole.
  Nanos tiling_cost = 0;

  // The rest is empty unless it offloads.
  struct Transfer {
    Index action;  // It begins before this one.
    Index item;
    bool is_fetch;
  };
  std::vector<Transfer> transfers;  // In order.
  std::vector<Index> leaving;  // Constants that are not needed at first, in the order to store.
  Nanos wait = 0;              // For transfers.
};

// A rough plan is the first that fits, which is enough to compare ways of offloading or tiling.
enum class Effort : std::uint8_t { kRough, kQuick, kFull };

// The most memory that one moment needs by itself. No plan takes less.
Bytes largest_moment(const Step& step);

// Deterministic. Nothing if it finds no schedule within the limit.
std::optional<Plan> make_plan(const Step& step, Bytes limit, Effort effort);

// About how long make_plan takes; up to four times that where little fits or plans vary widely.
Nanos planning_time(const Step& step, Effort effort);

}  // namespace dtr::engine::planner
