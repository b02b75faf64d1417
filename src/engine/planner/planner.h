#pragma once

#include <optional>
#include <vector>

#include "engine/planner/schedule.h"

namespace dtr::engine::planner {

struct Plan {
  struct Action {
    Position position;
    Index end_dropped;  // In `dropped`; its range begins where the previous action's ends.
  };

  std::vector<Action> actions;  // Every run, in order.
  std::vector<Index> dropped;   // Items whose buffers are not needed after a run that touches them.
  Nanos cost = 0;               // Of the replays.
};

enum class Effort : std::uint8_t { kQuick, kFull };

// Deterministic. Nothing if it finds no schedule within the limit.
std::optional<Plan> make_plan(const Step& step, Bytes limit, Effort effort);

// About how long make_plan takes; up to four times that where little fits or plans vary widely.
Nanos planning_time(const Step& step, Effort effort);

}  // namespace dtr::engine::planner
