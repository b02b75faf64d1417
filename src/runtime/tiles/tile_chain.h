// Runs a chain of calls a tile at a time; see Note [Tiles].
#pragma once

#include <vector>

#include "runtime/tiles/tile_results.h"

namespace dtr::runtime {

// It is put together under the lock, and runs without it. The run goes in rounds. In each, it finds
// which rows the readers' next pieces need of each streamed call, and makes those tiles in order.
class TileChain {
 public:
  // One of a recipe's inputs: the result of an earlier call in the chain, or else a storage.
  struct Input {
    static constexpr int kNoCall = -1;

    c10::Storage storage;
    int call = kNoCall;
  };

  TileChain(device::Device& device, Bytes scratch_bytes)
      : device_(device), scratch_bytes_(scratch_bytes) {}

  // Calls are numbered as they are added. `result` says which of its results is streamed.
  void add_streamed(const OperatorRecipe& recipe, std::vector<Input> inputs, int result,
                    Bytes result_bytes);
  // A call whose results are wanted whole. These come last: the run's own, and then any riders.
  void add_reader(const OperatorRecipe& recipe, std::vector<Input> inputs, Bytes result_bytes);

  enum class Writes : std::uint8_t { kToACopy, kInPlace };
  // Returns each reader's results, which are contiguous. The first takes `donated` if that is a
  // buffer, though the calls may be reading it. To be called inside run_unseen.
  std::vector<RowCall::Tensors> run(c10::DataPtr donated, Bytes donated_bytes, Writes writes);

  // On the CPU, what the call has taken so far.
  engine::Nanos time_of(std::size_t call) const { return calls_[call].time; }

 private:
  // Some rows of a call's streamed result.
  struct Tile {
    RowRange rows;
    c10::Storage storage;
    const char* first_row;
  };
  struct Call {
    RowCall kernel;
    std::vector<Input> inputs;
    int result;
    Bytes row_bytes;
    bool is_whole = false;  // Its tiles gave other bits than a whole run, so it runs as one tile.
    std::size_t last_reader = 0;
    std::vector<RowRange> pieces;  // Of a reader.
    std::vector<RowRange> wanted;  // In this round.
    std::vector<Tile> tiles;
    std::vector<Tile> blocks;  // Of a split call, if the next round may want more of them.
    engine::Nanos time = 0;
  };

  std::int64_t count_tiles_at_once() const;
  std::int64_t rows_in_a_round() const;
  static std::vector<RowRange> find_pieces(const RowLayout& layout, std::int64_t most_rows);
  std::span<const RowRange> pieces_in(const Call& reader, std::int64_t round) const;

  // These find the wanted rows, and return the first byte of the donated buffer that those read.
  Bytes plan_round(std::int64_t round);
  Bytes plan_streamed_calls();
  Bytes want_inputs(const Call& call, RowRange piece);
  Bytes want(const Call& call, const TensorArgument& layout);

  void make_wanted_tiles();
  void drop_tiles();
  bool is_streamed_from(const c10::Storage& storage) const;

  Tile make_tile(Call& call, RowRange rows);
  Tile make_piece(Call& call, RowRange piece);
  at::Tensor make_argument(const Call& call, const TensorArgument& layout) const;
  RowCall::Tensors run_piece(Call& call, RowRange piece, Writes writes);
  RowCall::Tensors run_whole(Call& call, Writes writes);
  std::vector<RowCall::Tensors> run_on_meta(c10::DataPtr donated, Bytes donated_bytes,
                                            Writes writes);
  RowCall::Tensors finish(Call& reader, TileResults& results);
  std::span<Call> readers() { return std::span(calls_).subspan(streamed_count_); }

  device::Device& device_;
  Bytes scratch_bytes_;
  std::vector<Call> calls_;
  std::size_t streamed_count_ = 0;
  std::int64_t round_rows_ = 0;  // Of the first reader.
  const void* donated_ = nullptr;
};

}  // namespace dtr::runtime
