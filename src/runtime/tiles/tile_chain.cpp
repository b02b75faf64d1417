#include "runtime/tiles/tile_chain.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <chrono>
#include <list>

#include "device/raw_tensor.h"
#include "engine/contract.h"
#include "runtime/tiles/row_check.h"

namespace dtr::runtime {
namespace {

using checkpoint_tensor::ByteRange;

// Kernels read in vectors of up to this many bytes, from the first address that allows it.
constexpr Bytes kRowAlignment = 32;
// A round's pieces may reach back by so many rows into the last round's.
constexpr std::int64_t kOverlappingRows = 64;

RowRange rows_that_hold(ByteRange bytes, Bytes row_bytes) {
  return {bytes.begin / row_bytes, (bytes.end + row_bytes - 1) / row_bytes};
}

void join_neighbours(std::vector<RowRange>& ranges) {
  std::ranges::sort(ranges, {}, &RowRange::begin);
  std::size_t count = 0;
  for (const RowRange range : ranges) {
    if (count > 0 && range.begin <= ranges[count - 1].end) {
      ranges[count - 1].end = std::max(ranges[count - 1].end, range.end);
    } else {
      ranges[count++] = range;
    }
  }
  ranges.resize(count);
}

class Timing {
 public:
  explicit Timing(engine::Nanos& total) : total_(total) {}
  Timing(const Timing&) = delete;
  Timing& operator=(const Timing&) = delete;
  ~Timing() {
    total_ += std::chrono::nanoseconds(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  engine::Nanos& total_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace

void TileChain::add_reader(const OperatorRecipe& recipe, std::vector<Input> inputs,
                           Bytes result_bytes) {
  for (const Input& input : inputs) {
    if (input.call != Input::kNoCall) calls_[input.call].last_reader = calls_.size();
  }
  const RowCall kernel(recipe);
  calls_.push_back({kernel, std::move(inputs), 0, result_bytes / kernel.layout().rows});
}

void TileChain::add_streamed(const OperatorRecipe& recipe, std::vector<Input> inputs, int result,
                             Bytes result_bytes) {
  DTR_REQUIRE(readers().empty());
  add_reader(recipe, std::move(inputs), result_bytes);
  calls_[streamed_count_++].result = result;
}

// A tile goes after its last reader. This counts the running kernel's result too.
std::int64_t TileChain::count_tiles_at_once() const {
  std::int64_t most = 0;
  for (std::size_t index = 0; index <= streamed_count_; ++index) {
    const auto is_alive = [&](const Call& call) { return call.last_reader >= index; };
    most = std::max(most, std::ranges::count_if(std::span(calls_).first(index), is_alive));
  }
  return most + 1;
}

// A chain with split calls goes a block at a time. Any other takes as many rows as its scratch
// holds, with one tile more for a kernel's workspace.
std::int64_t TileChain::rows_in_a_round() const {
  const RowLayout& layout = calls_[streamed_count_].kernel.layout();
  Bytes widest = 1;
  std::int64_t block_rows = 0;
  for (const Call& call : calls_) {
    const RowLayout& own = call.kernel.layout();
    block_rows = std::max(block_rows, own.block_rows);
    Bytes item = call.row_bytes / own.width;
    for (const TensorArgument& tensor : call.kernel.recipe().tensors) {
      if (c10::isFloatingType(tensor.type.toScalarType()))
        item = std::max(item, tensor.item_bytes());
    }
    widest = std::max(widest, own.rows * own.width * item / layout.rows);
  }
  const std::int64_t rows =
      block_rows > 0 ? block_rows : scratch_bytes_ / (count_tiles_at_once() + 1) / widest;
  return std::max(rows / layout.least_rows, std::int64_t{1}) * layout.least_rows;
}

// They must not overlap, or a call that works in place would write some rows twice.
std::vector<RowRange> TileChain::find_pieces(const RowLayout& layout, std::int64_t most_rows) {
  std::vector<RowRange> pieces;
  for (std::int64_t row = 0; row < layout.rows; row = pieces.back().end) {
    const RowRange piece = layout.pieces_for({row, std::min(row + most_rows, layout.rows)}).front();
    if (piece.begin < row) {
      pieces.back().end = piece.end;
    } else {
      pieces.push_back(piece);
    }
  }
  return pieces;
}

// All readers get through their rows at the same pace. A piece belongs to the round of its middle.
std::span<const RowRange> TileChain::pieces_in(const Call& reader, std::int64_t round) const {
  const double pace = static_cast<double>(reader.kernel.layout().rows) /
                      static_cast<double>(calls_[streamed_count_].kernel.layout().rows);
  const auto round_of = [&](RowRange piece) {
    const std::int64_t middle = (piece.begin + piece.end - 1) / 2;
    return static_cast<std::int64_t>(static_cast<double>(middle) / pace) / round_rows_;
  };
  return std::ranges::equal_range(reader.pieces, round, {}, round_of);
}

Bytes TileChain::want(const Call& call, const TensorArgument& layout) {
  if (layout.input == TensorArgument::kShapeOnly) return engine::kNoLimit;
  const Input& input = call.inputs[layout.input];
  if (input.call == Input::kNoCall) {
    const bool is_donated = donated_ != nullptr && input.storage.data() == donated_;
    return is_donated ? layout.viewed_bytes().begin : engine::kNoLimit;
  }
  Call& producer = calls_[input.call];
  producer.wanted.push_back(rows_that_hold(layout.viewed_bytes(), producer.row_bytes));
  return engine::kNoLimit;
}

Bytes TileChain::want_inputs(const Call& call, RowRange piece) {
  const RowLayout& layout = call.kernel.layout();
  const auto& tensors = call.kernel.recipe().tensors;
  Bytes lowest = engine::kNoLimit;
  for (std::size_t i = 0; i < tensors.size() && (call.is_whole || !layout.is_blank(piece)); ++i) {
    lowest = std::min(lowest, want(call, call.is_whole ? tensors[i] : layout.tile_of(i, piece)));
  }
  return lowest;
}

Bytes TileChain::plan_streamed_calls() {
  Bytes lowest = engine::kNoLimit;
  for (std::size_t index = streamed_count_; index-- > 0;) {
    Call& call = calls_[index];
    join_neighbours(call.wanted);
    if (call.is_whole && !call.tiles.empty()) call.wanted.clear();
    for (const RowRange rows : call.wanted) {
      for (const RowRange piece : call.kernel.layout().pieces_for(rows))
        lowest = std::min(lowest, want_inputs(call, piece));
    }
  }
  return lowest;
}

Bytes TileChain::plan_round(std::int64_t round) {
  for (Call& call : calls_) call.wanted.clear();
  Bytes lowest = engine::kNoLimit;
  for (const Call& reader : readers()) {
    for (const RowRange piece : pieces_in(reader, round))
      lowest = std::min(lowest, want_inputs(reader, piece));
  }
  return std::min(lowest, plan_streamed_calls());
}

void TileChain::make_wanted_tiles() {
  for (std::size_t index = 0; index < streamed_count_; ++index) {
    Call& call = calls_[index];
    for (const RowRange rows : std::exchange(call.wanted, {})) {
      if (!call.is_whole || call.tiles.empty()) call.tiles.push_back(make_tile(call, rows));
    }
    for (const Input& input : call.inputs) {
      if (input.call == Input::kNoCall) continue;
      Call& read = calls_[input.call];
      if (read.last_reader == index && !read.is_whole) read.tiles.clear();
    }
  }
}

bool TileChain::is_streamed_from(const c10::Storage& storage) const {
  const auto is_it = [&](const Input& input) {
    return input.call == Input::kNoCall && input.storage.data() == storage.data();
  };
  return std::ranges::any_of(std::span(calls_).first(streamed_count_), [&](const Call& call) {
    return std::ranges::any_of(call.inputs, is_it);
  });
}

void TileChain::drop_tiles() {
  for (Call& call : calls_) {
    if (!call.is_whole) call.tiles.clear();
  }
}

TileChain::Tile TileChain::make_piece(Call& call, RowRange piece) {
  const auto made = std::ranges::find(call.blocks, piece.begin,
                                      [](const Tile& block) { return block.rows.begin; });
  if (made != call.blocks.end()) return *made;
  const at::Tensor result = (call.is_whole ? run_whole(call, Writes::kToACopy)
                                           : run_piece(call, piece, Writes::kToACopy))[call.result];
  return {piece, result.storage(), static_cast<const char*>(result.const_data_ptr())};
}

TileChain::Tile TileChain::make_tile(Call& call, RowRange rows) {
  const RowLayout& layout = call.kernel.layout();
  if (call.is_whole) return make_piece(call, {0, layout.rows});
  const auto pieces = layout.pieces_for(rows);
  // Rows that are shifted against the blocks would have each block made twice.
  const bool keeps_blocks =
      layout.is_split() && (rows.begin != pieces.front().begin || rows.end != pieces.back().end);
  std::erase_if(call.blocks, [&](const Tile& block) {
    return block.rows.end <= rows.begin - kOverlappingRows || block.rows.begin >= rows.end;
  });
  std::vector<Tile> blocks;
  const auto make = [&](RowRange piece) {
    Tile made = make_piece(call, piece);
    std::erase_if(call.blocks, [&](const Tile& block) { return block.rows.begin <= piece.begin; });
    if (keeps_blocks && piece.end > rows.end - kOverlappingRows) blocks.push_back(made);
    return made;
  };
  const auto padding_before = [&](std::int64_t row) {
    return device_.id().is_cpu() ? 0 : row * call.row_bytes % kRowAlignment;
  };
  Tile tile;
  if (pieces.size() == 1 && padding_before(pieces[0].begin) == 0) {
    tile = make(pieces[0]);
  } else {
    const Bytes bytes = padding_before(rows.begin) + rows.size() * call.row_bytes;
    c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, device_.make_buffer(bytes));
    char* const first_row = static_cast<char*>(storage.mutable_data()) + padding_before(rows.begin);
    for (const RowRange piece : pieces) {
      const RowRange part{std::max(piece.begin, rows.begin), std::min(piece.end, rows.end)};
      device::copy_bytes(first_row + (part.begin - rows.begin) * call.row_bytes, device_.id(),
                         make(piece).first_row + (part.begin - piece.begin) * call.row_bytes,
                         device_.id(), part.size() * call.row_bytes);
    }
    tile = {rows, std::move(storage), first_row};
  }
  call.blocks = std::move(blocks);
  return tile;
}

// A streamed input gets a storage of its full size, of which only one tile's bytes may be read.
at::Tensor TileChain::make_argument(const Call& call, const TensorArgument& layout) const {
  if (layout.input == TensorArgument::kShapeOnly)
    return layout.rebuild(device::borrow_storage(nullptr, 0, device_.id()));
  const Input& input = call.inputs[layout.input];
  if (input.call == Input::kNoCall) return layout.rebuild(input.storage);
  const Call& producer = calls_[input.call];
  const RowRange rows = rows_that_hold(layout.viewed_bytes(), producer.row_bytes);
  const auto tile = std::ranges::find_if(producer.tiles, [&](const Tile& made) {
    return made.rows.begin <= rows.begin && rows.end <= made.rows.end;
  });
  DTR_REQUIRE(tile != producer.tiles.end());
  return layout.rebuild(
      device::borrow_storage(tile->first_row - tile->rows.begin * producer.row_bytes,
                             producer.kernel.layout().rows * producer.row_bytes, device_.id()));
}

RowCall::Tensors TileChain::run_piece(Call& call, RowRange piece, Writes writes) {
  const RowLayout& layout = call.kernel.layout();
  RowCall::Tensors tiles;
  for (std::size_t i = 0; i < call.kernel.recipe().tensors.size() && !layout.is_blank(piece); ++i) {
    tiles.push_back(make_argument(call, layout.tile_of(i, piece)));
  }
  const Timing timing(call.time);
  if (call.kernel.is_in_place() && writes == Writes::kToACopy) tiles[0] = tiles[0].clone();
  return call.kernel.run(piece, std::move(tiles));
}

RowCall::Tensors TileChain::run_whole(Call& call, Writes writes) {
  const OperatorRecipe& recipe = call.kernel.recipe();
  torch::jit::Stack stack = replay::copy_values(recipe.arguments);
  for (const TensorArgument& tensor : recipe.tensors) {
    const at::Tensor argument = make_argument(call, tensor);
    const bool is_copied =
        call.kernel.is_in_place() && writes == Writes::kToACopy && tensor.place.argument == 0;
    replay::put_tensor(stack, tensor.place, is_copied ? argument.detach().clone() : argument);
  }
  recipe.run_kernel(stack);
  RowCall::Tensors results;
  replay::for_each_tensor(
      stack, [&](const at::Tensor& result, replay::Place) { results.push_back(result); });
  return results;
}

RowCall::Tensors TileChain::finish(Call& reader, TileResults& results) {
  RowCall::Tensors whole_arguments;
  if (reader.kernel.layout().rule->kind == RowRule::Kind::kLoss) {
    const auto others = std::span(reader.kernel.recipe().tensors).subspan(1);
    for (const TensorArgument& tensor : others) want(reader, tensor);
    plan_streamed_calls();
    make_wanted_tiles();
    for (const TensorArgument& tensor : others)
      whole_arguments.push_back(make_argument(reader, tensor));
  }
  return results.finish(whole_arguments);
}

// Its tensors have no values, so each result need only take its memory.
std::vector<RowCall::Tensors> TileChain::run_on_meta(c10::DataPtr donated, Bytes donated_bytes,
                                                     Writes writes) {
  std::vector<RowCall::Tensors> all;
  for (Call& reader : readers()) {
    const RowCall& kernel = reader.kernel;
    TileResults results(kernel, device_, std::exchange(donated, {}), donated_bytes);
    if (kernel.layout().sum_sizes) {
      all.push_back({at::empty(*kernel.layout().sum_sizes, kernel.probe()[0].options())});
      continue;
    }
    if (!kernel.is_in_place() || writes == Writes::kToACopy)
      results.add({}, kernel.probe(), engine::kNoLimit);
    all.push_back(finish(reader, results));
  }
  return all;
}

std::vector<RowCall::Tensors> TileChain::run(c10::DataPtr donated, Bytes donated_bytes,
                                             Writes writes) {
  for (Call& call : calls_) call.is_whole = !has_same_bits_by_rows(call.kernel);
  Call& first = readers().front();
  if (device_.id().is_meta()) return run_on_meta(std::move(donated), donated_bytes, writes);
  // The calls that run whole read their inputs before any is overwritten.
  for (Call& call : std::span(calls_).first(streamed_count_)) {
    if (call.is_whole) call.wanted = {{0, 1}};
  }
  if (first.is_whole) want_inputs(first, {});
  plan_streamed_calls();
  make_wanted_tiles();
  if (first.is_whole) return {run_whole(first, writes)};
  drop_tiles();

  if (first.kernel.is_in_place() && writes == Writes::kInPlace) {
    // A later tile may be made from rows that an earlier one overwrites, as in x += x * x[0].
    const c10::Storage& written = first.inputs[first.kernel.recipe().tensors[0].input].storage;
    if (is_streamed_from(written)) {
      void* const data = const_cast<void*>(written.data());
      donated = {data, data, [](void* /*borrowed*/) {}, device_.id()};
      donated_bytes = static_cast<Bytes>(written.nbytes());
      writes = Writes::kToACopy;
    }
  }
  round_rows_ = rows_in_a_round();
  for (Call& reader : readers()) reader.pieces = find_pieces(reader.kernel.layout(), round_rows_);
  const std::int64_t rounds = (first.kernel.layout().rows + round_rows_ - 1) / round_rows_;
  // For each round, how much of the donated buffer neither it nor a later one reads.
  std::vector<Bytes> unread(rounds + 1, engine::kNoLimit);
  donated_ = donated.get();
  for (std::int64_t round = rounds; donated_ != nullptr && round-- > 0;)
    unread[round] = std::min(unread[round + 1], plan_round(round));

  std::list<TileResults> results;
  for (const Call& reader : readers())
    results.emplace_back(reader.kernel, device_, std::exchange(donated, {}), donated_bytes);
  const bool writes_in_place = first.kernel.is_in_place() && writes == Writes::kInPlace;
  for (std::int64_t round = 0; round < rounds; ++round) {
    plan_round(round);
    make_wanted_tiles();
    auto result = results.begin();
    for (Call& reader : readers()) {
      const auto pieces = pieces_in(reader, round);
      for (const RowRange& piece : pieces) {
        const RowCall::Tensors tiles = run_piece(reader, piece, writes);
        const Timing timing(reader.time);
        if (!writes_in_place) result->add(piece, tiles, unread[round + (&piece == &pieces.back())]);
      }
      ++result;
    }
    drop_tiles();
  }
  std::vector<RowCall::Tensors> all;
  auto result = results.begin();
  for (Call& reader : readers()) all.push_back(finish(reader, *result++));
  return all;
}

}  // namespace dtr::runtime
