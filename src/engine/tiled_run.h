// Note [Tiles]
// A language model's peak is several copies of its logits, each made from the last row by row:
//
//     logits = h @ w               # Whole, as a product's bits depend on its shape.
//     p = logits.log_softmax(-1)   # It does not fit, so it is born evicted, and nothing runs.
//     loss = nll_loss(p, labels)   # Runs by tiles. Each tile of p is made for it, and dropped.
//     g = ...                      # The gradients of both are born evicted too.
//     g @ w.T                      # Needs all of g. It is made by tiles, over the logits' buffer.
//
// A value that is made in tiles for a reader is streamed, and stays evicted. The resident values
// that such a chain begins with are its sources. One of them can be the donor of the result's
// buffer, which evicts it.
//
// Note [Riders]
// A split product's gradient has two or three readers, and each would make every tile again:
//
//     g.T @ h    # Waits: it is born evicted, though its result is narrow.
//     g @ w      # So does this.
//     ...        # Whichever is needed first is replayed, and the other rides along on its tiles.
//
// Before any call that has to run, the driver has all such results computed and makes them plain.
#pragma once

#include <vector>

#include "engine/graph.h"

namespace dtr::engine {

enum class Way : std::uint8_t { kWhole, kByTiles, kOverAnInput, kBornEvicted };

// The most operators that one run streams. Whatever lies before them is made whole.
inline constexpr std::size_t kLongestChain = 16;
// In a step that splits calls, a chain may hold both passes of an MLP with adapters.
inline constexpr std::size_t kLongestSplitChain = 48;

// What tiles add to operators of this cost, as each is copied and takes a launch.
// Beside a split call's arithmetic that is little.
inline Nanos tiling_overhead(Nanos cost, const RowInfo& rows) {
  return cost / (rows.is_split() ? 16 : 4);
}

struct TiledRun {
  struct Streamed {
    Value* value;
    Operator* producer;
    std::size_t output = 0;  // Which of its producer's it is.
  };

  std::vector<Streamed> streamed;  // In the order of their first runs.
  std::vector<Value*> sources;     // None twice.
  // A value is null until the replay begins, and stays so if nobody needs it then.
  std::vector<Streamed> riders;
  Bytes scratch_bytes = 0;
  // Of the call and its riders, as in RowInfo, and of all results after their first.
  Bytes narrow_bytes = 0;
  Value* donor = nullptr;  // It counts as evicted already, and the backend takes its buffer.
};

// How a first run goes, between Engine::begin_call and its end.
struct CallByRows {
  RowInfo rows;
  int overwrites = -1;  // The input that it writes, if any.

  // The engine fills these in. A donor makes kOverAnInput of kByTiles.
  Way way = Way::kWhole;
  TiledRun run;
};

}  // namespace dtr::engine
