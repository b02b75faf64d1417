// A step as the search for replays sees it when its large results are born evicted. Each reader of
// one takes over its producer's inputs and cost, and the result itself takes no memory:
//
//     p = f(x)       # Reads nothing, and costs nothing.
//     loss = g(p)    # Reads x, and costs f and g.
//
// See Note [Tiles].
#pragma once

#include <vector>

#include "engine/planner/step.h"
#include "engine/tiled_run.h"

namespace dtr::engine::planner {

struct TiledStep {
  // Tiles the calls that can run by rows, and that have a tensor of at least so many bytes.
  TiledStep(const Step& original, Bytes least_bytes);

  Step step;              // With the original's moments and items.
  std::vector<Way> ways;  // By moment.
};

// The sizes that are worth trying for that, in falling order.
std::vector<Bytes> sizes_to_tile(const Step& step, Bytes limit);

}  // namespace dtr::engine::planner
