#include "runtime/tiles/row_check.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>
#include <c10/util/SmallVector.h>

#include <atomic>
#include <bit>
#include <mutex>
#include <unordered_map>

namespace dtr::runtime {
namespace {

using Tensors = RowCall::Tensors;

// Kernels choose their code by the alignment of each row, up to so many elements.
constexpr std::int64_t kAlignedElements = 16;

struct Outcomes {
  std::mutex mutex;
  std::unordered_map<std::size_t, bool> same;
  std::atomic<bool> any_differs = false;  // Almost never, which spares most calls their key.
};

Outcomes& outcomes() {
  static auto* const state = new Outcomes;
  return *state;
}

RowRange first_rows(const RowLayout& layout, std::int64_t count) {
  return {layout.window.begin, layout.window.begin + count};
}

std::size_t key_of(std::string_view name, const RowLayout& layout,
                   std::span<const TensorArgument> tensors, c10::Device device) {
  const auto rows = static_cast<std::uint64_t>(layout.rule->adds_up ? layout.rows : 0);
  c10::SmallVector<std::int64_t, 32> facts{
      static_cast<std::int64_t>(std::hash<std::string_view>()(name)), layout.width,
      static_cast<std::int64_t>(std::hash<c10::Device>()(device)),
      static_cast<std::int64_t>(std::bit_width(rows))};
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const TensorArgument tile = layout.tile_of(i, first_rows(layout, layout.least_rows));
    facts.push_back(static_cast<std::int64_t>(tile.type.toScalarType()));
    facts.push_back(tile.offset % kAlignedElements);
    for (const std::int64_t stride : tile.layout.strides_arrayref())
      facts.push_back(stride <= 1 ? -stride - 1 : stride % kAlignedElements);
  }
  // c10::hash_combine would give two lists of small numbers one key, and so skip a check.
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(facts.data()), facts.size_in_bytes()});
}

std::optional<bool> find_outcome(std::size_t key) {
  const std::scoped_lock lock(outcomes().mutex);
  const auto found = outcomes().same.find(key);
  return found == outcomes().same.end() ? std::nullopt : std::optional(found->second);
}

// Pairs of opposite numbers of many sizes, shuffled. Their sum is nothing but its rounding errors,
// so another order shows even in a result of 16 bits.
at::Tensor make_cancelling_row(std::int64_t width, c10::Device device) {
  constexpr std::int64_t kShufflingPrime = 1'000'003;
  constexpr double kLargestExponent = 9;  // Half precision reaches from e^-9 to e^11.
  const at::Tensor place = at::arange(width, at::TensorOptions(device).dtype(at::kLong))
                               .mul_(kShufflingPrime)
                               .remainder_(width);
  const at::Tensor pair = place.div(2, "trunc").to(at::kFloat);
  const at::Tensor sign = place.remainder(2).mul_(2).sub_(1).mul_(pair.lt(width / 2));
  return pair.mul(pair).sin_().mul_(kLargestExponent).exp_().mul_(sign);
}

class Comparison {
 public:
  // With `is_widened`, numbers of 16 bits are replaced by float32, which hides fewer differences.
  Comparison(const RowCall& call, bool is_widened)
      : call_(call), layout_(call.layout()), is_widened_(is_widened) {}

  // With the strides and the alignment of the real tensors.
  bool holds_for_few_rows() const {
    // What the CPU's threads leave over is ruled out by the layout, and would be no fault here.
    const std::int64_t rows =
        layout_.pieces_for(first_rows(layout_, 3 * layout_.least_rows)).front().size();
    Tensors sample;
    for (std::size_t i = 0; i < call_.recipe().tensors.size(); ++i)
      sample.push_back(make_sample(layout_.tile_of(i, first_rows(layout_, rows)), i));
    return holds(sample, rows, rows);
  }

  // A sum's kernel is chosen by the number of rows too. These overlap, so that they take little.
  bool holds_for_all_rows() const {
    constexpr std::int64_t kMostTiles = 8;
    TensorArgument whole = layout_.tile_of(0, first_rows(layout_, layout_.least_rows));
    const std::int64_t stride = kAlignedElements + whole.layout.stride_at(0) % kAlignedElements;
    const std::int64_t rows =
        std::min(layout_.rows, kMostTiles * layout_.least_rows * layout_.width / stride);
    if (rows < 3 * layout_.least_rows) return true;
    whole.layout.set_sizes({rows, layout_.width});
    whole.layout.set_strides({stride, 1});
    return holds({make_sample(whole, 0)}, rows, 3 * layout_.least_rows);
  }

 private:
  // Indices and labels are 0, which is always valid. Outside sums, other numbers are positive, to
  // suit a logarithm, and below 1 for an operator that may want probabilities.
  at::Tensor make_sample(const TensorArgument& tile, std::size_t index) const {
    const c10::Device device = call_.recipe().device();
    c10::ScalarType type = tile.type.toScalarType();
    if (is_widened_ && c10::isFloatingType(type)) type = at::kFloat;
    const auto options = at::TensorOptions(device).dtype(type);
    if (layout_.rule->kind == RowRule::Kind::kZeros) return at::zeros({1}, options);
    const std::int64_t offset = tile.offset % kAlignedElements;
    const std::int64_t elements = offset + tile.viewed_bytes().size() / tile.item_bytes();
    at::Tensor numbers;
    if (!c10::isFloatingType(type)) {
      numbers = at::zeros({elements}, options);
    } else if (layout_.rule->adds_up) {
      numbers = make_cancelling_row(layout_.width, device)
                    .to(type)
                    .repeat({elements / layout_.width + 1});
    } else {
      numbers = at::arange(elements, options.dtype(at::kFloat));
      numbers.add_(static_cast<double>(index) / 3).sin_().add_(1.1);
      numbers = (layout_.rule->checks_values ? numbers.div_(2.2) : numbers).to(type);
    }
    return numbers.as_strided(tile.layout.sizes_arrayref(), tile.layout.strides_arrayref(), offset);
  }

  Tensors run(Tensors tiles, std::int64_t first, std::int64_t count) const {
    for (std::size_t i = 0; i < tiles.size(); ++i) {
      if (layout_.has_rows(i)) tiles[i] = tiles[i].narrow(0, first, count);
    }
    if (call_.is_in_place()) tiles[0] = tiles[0].clone();
    return call_.call_kernel(std::move(tiles), count, is_widened_);
  }

  bool holds(const Tensors& sample, std::int64_t rows, std::int64_t compared_rows) const {
    const auto bytes = [](const at::Tensor& tensor) {
      return tensor.contiguous().view(-1).view(at::kByte);
    };
    const Tensors whole = run(sample, 0, rows);
    for (std::int64_t first = 0; first < compared_rows;) {
      const std::int64_t row = layout_.window.begin + first;
      const std::int64_t count =
          std::min(layout_.pieces_for({row, row + 1}).front().size(), compared_rows - first);
      const Tensors part = run(sample, first, count);
      for (std::size_t i = 0; i < whole.size(); ++i) {
        if (whole[i].numel() == 0) continue;  // Such as a buffer that only the CPU fills.
        if (!bytes(whole[i].narrow(0, first, count)).equal(bytes(part[i]))) return false;
      }
      first += count;
    }
    return true;
  }

  const RowCall& call_;
  const RowLayout& layout_;
  bool is_widened_;
};

// A kernel that converts its input first would make all of the overlapping rows.
bool adds_up_in_place(const RowCall& call) {
  const OperatorRecipe& recipe = call.recipe();
  const RowRule& rule = *call.layout().rule;
  const c10::ScalarType type = recipe.tensors[0].type.toScalarType();
  const bool is_converted =
      recipe.device().is_cpu() && c10::isReducedFloatingType(type) && rule.is_mean;
  return rule.adds_up && recipe.arguments[rule.type].isNone() && c10::isFloatingType(type) &&
         !is_converted;
}

// Softmax and its kin round their row's sum away.
bool hides_its_sum(const RowCall& call) {
  const RowRule& rule = *call.layout().rule;
  return rule.kind == RowRule::Kind::kAlongRows && !rule.adds_up && !rule.checks_values &&
         c10::isReducedFloatingType(call.probe().front().scalar_type());
}

}  // namespace

bool has_same_bits_by_rows(const RowCall& call) {
  const OperatorRecipe& recipe = call.recipe();
  if (recipe.device().is_meta() || call.layout().is_split()) return true;
  const std::size_t key = key_of(recipe.name(), call.layout(), recipe.tensors, recipe.device());
  if (const auto known = find_outcome(key)) return *known;
  const Comparison comparison(call, /*is_widened=*/false);
  const bool same =
      comparison.holds_for_few_rows() &&
      (!adds_up_in_place(call) || comparison.holds_for_all_rows()) &&
      (!hides_its_sum(call) || Comparison(call, /*is_widened=*/true).holds_for_few_rows());
  if (!same) {
    outcomes().any_differs = true;
    TORCH_WARN("torch_dtr: ", recipe.name(), " gives other bits on ", recipe.device(),
               " when it runs by rows of ", call.layout().width,
               " elements. It will run whole, which takes more memory.");
  }
  const std::scoped_lock lock(outcomes().mutex);
  return outcomes().same[key] = same;
}

bool differs_by_rows(std::string_view name, const RowLayout& layout,
                     std::span<const TensorArgument> tensors, c10::Device device) {
  return outcomes().any_differs && find_outcome(key_of(name, layout, tensors, device)) == false;
}

}  // namespace dtr::runtime
