#include "runtime/tiles/row_layout.h"

#include <ATen/core/Reduction.h>

#include <algorithm>
#include <numeric>

namespace dtr::runtime {
namespace {

using Kind = RowRule::Kind;

constexpr std::int64_t kLeastWidth = 8;
// A sum over one row is split among the CPU's threads. An accelerator shapes its blocks by the
// number of rows up to 16, and sums in an order that depends on a row's alignment.
constexpr std::int64_t kLeastRowsOnCpu = 2;
constexpr std::int64_t kLeastRowsOnAccelerator = 16;
constexpr std::int64_t kElementsThatAlign = 16;
// From this width an accelerator splits a row's sum among blocks, if there are few rows: each of a
// block's 512 threads would have 256 numbers or more.
constexpr std::int64_t kWidthOfSplitSums = 255 * 512 + 1;
constexpr std::int64_t kLeastPiecesInASegment = 3;

bool names_last_dimension(const c10::IValue& dim, std::int64_t dimensions) {
  if (dim.isIntList())
    return dim.toIntList().size() == 1 && names_last_dimension(dim.toIntList().get(0), dimensions);
  return dim.isInt() && (dim.toInt() == -1 || dim.toInt() == dimensions - 1);
}

// Rows are then apart from each other, and PyTorch makes a contiguous result.
bool is_in_order(const TensorArgument& tensor) {
  std::int64_t extent = 1;
  for (std::size_t d = tensor.layout.size(); d-- > 0;) {
    const std::int64_t size = tensor.layout.size_at(d);
    const std::int64_t stride = tensor.layout.stride_at(d);
    if (stride == 0) continue;
    // Even a dimension of size 1 can make a result channels-last.
    if (stride < extent) return false;
    if (size > 1) extent = size * stride;
  }
  return true;
}

bool is_unused_buffer(const RowRule& rule, const TensorArgument& tensor) {
  return tensor.place.argument == rule.buffer && tensor.layout.sizes_arrayref().equals({0});
}

bool has_odd_strides_of_no_extent(const TensorArgument& tensor) {
  std::int64_t extent = 1;
  bool is_odd = false;
  for (std::size_t d = tensor.layout.size(); d-- > 0; extent *= tensor.layout.size_at(d)) {
    if (tensor.layout.stride_at(d) == extent) continue;
    if (tensor.layout.size_at(d) > 1) return false;  // It is not dense, and so is not copied.
    is_odd = true;
  }
  return is_odd;
}

bool is_plain_option(const c10::IValue& value, c10::Device device) {
  if (value.isDevice())
    return value.toDevice().type() == device.type() &&
           (!value.toDevice().has_index() || value.toDevice() == device);
  return !value.isComplexDouble() && !value.isSymInt() &&
         !(value.isTensor() && value.toTensor().defined() &&
           (value.toTensor().dim() > 0 || value.toTensor().is_complex()));
}

}  // namespace

std::optional<RowLayout> RowLayout::find(const RowRule& rule,
                                         std::span<const TensorArgument> tensors,
                                         std::span<const c10::IValue> arguments, c10::Device device,
                                         int threads, std::int64_t block_rows) {
  RowLayout layout;
  layout.rule = &rule;
  layout.block_rows = block_rows;
  layout.threads_ = rule.has_scalar_tail && device.is_cpu() && block_rows == 0 ? threads : 0;
  const auto is_plain = [&](const c10::IValue& value) { return is_plain_option(value, device); };
  if (tensors.empty() || !std::ranges::all_of(arguments, is_plain)) return std::nullopt;
  if (!layout.add_tensors(tensors, arguments)) return std::nullopt;
  if (layout.merged_.empty()) layout.merge_dimensions();
  if (layout.merged_.empty()) return std::nullopt;
  layout.least_rows = device.is_cpu() ? kLeastRowsOnCpu : kLeastRowsOnAccelerator;
  if (layout.is_split()) layout.least_rows = 1;
  if (!layout.is_split() && !layout.keeps_the_bits(device, arguments)) return std::nullopt;
  return layout;
}

bool RowLayout::add_tensors(std::span<const TensorArgument> tensors,
                            std::span<const c10::IValue> arguments) {
  if (rule->kind == Kind::kProduct) return is_split() && add_factors(tensors);
  if (!find_shape(tensors, arguments)) return false;
  if (rule->kind == Kind::kSliceBackward &&
      !names_last_dimension(arguments[rule->dim], std::ssize(leading) + 1)) {
    return !is_split() && add_sliced_gradient(tensors[0], arguments);
  }
  return add_operands(tensors) &&
         (!is_summed_across_rows(arguments) || add_target_of_sum(tensors[0], arguments));
}

// An exact loss gathers its terms first, and adds them up whole.
bool RowLayout::is_summed_across_rows(std::span<const c10::IValue> arguments) const {
  if (rule->reduction != RowRule::kAbsent)
    return is_split() && arguments[rule->reduction].toInt() != at::Reduction::None;
  return rule->adds_up && (rule->dim == RowRule::kAbsent ||
                           !names_last_dimension(arguments[rule->dim], std::ssize(leading) + 1));
}

bool RowLayout::add_operands(std::span<const TensorArgument> tensors) {
  return std::ranges::all_of(tensors, [&](const TensorArgument& one) { return add_operand(one); });
}

bool RowLayout::find_shape(std::span<const TensorArgument> tensors,
                           std::span<const c10::IValue> arguments) {
  if (rule->kind == Kind::kZeros || rule->kind == Kind::kSliceBackward) {
    if (!arguments[rule->rows_from].isIntList()) return false;
    for (const std::int64_t size : arguments[rule->rows_from].toDimVector())
      leading.push_back(size);
  }
  for (const TensorArgument& tensor : tensors) {
    const c10::IntArrayRef sizes = tensor.layout.sizes_arrayref();
    if (is_unused_buffer(*rule, tensor)) continue;
    if (rule->kind == Kind::kElementwise) {
      if (sizes.size() > leading.size())
        leading.insert(leading.begin(), sizes.size() - leading.size(), 1);
      for (std::size_t d = 1; d <= sizes.size(); ++d) {
        if (sizes[sizes.size() - d] != 1) leading[leading.size() - d] = sizes[sizes.size() - d];
      }
    } else if (leading.empty() && tensor.place.argument == rule->rows_from) {
      leading.assign(sizes.begin(), sizes.end());
    }
  }
  if (leading.size() < 2 ||
      std::ranges::any_of(leading, [](std::int64_t size) { return size < 1; }))
    return false;
  if (rule->kind == Kind::kAlongRows && rule->dim != RowRule::kAbsent && !rule->adds_up &&
      !names_last_dimension(arguments[rule->dim], std::ssize(leading))) {
    return false;
  }
  width = leading.pop_back_val();
  rows = std::accumulate(leading.begin(), leading.end(), std::int64_t{1}, std::multiplies<>());
  return width >= kLeastWidth;
}

bool RowLayout::add_operand(const TensorArgument& tensor) {
  const c10::IntArrayRef sizes = tensor.layout.sizes_arrayref();
  const c10::IntArrayRef strides = tensor.layout.strides_arrayref();
  if (tensor.keys.has_any(
          c10::DispatchKeySet({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative})) ||
      c10::isComplexType(tensor.type.toScalarType())) {
    return false;
  }
  Operand& operand =
      operands_.emplace_back(Operand{tensor, Operand::Role::kWhole, Sizes(leading.size(), 0)});
  const bool is_elementwise = rule->kind == Kind::kElementwise;
  if (rule->kind == Kind::kZeros || sizes.empty() || is_unused_buffer(*rule, tensor))
    return is_elementwise || rule->kind != Kind::kAlongRows;
  if (is_elementwise && sizes.back() != width && sizes.back() != 1) return false;
  if (sizes.size() == 1 && (rule->kind == Kind::kLoss || rule->kind == Kind::kLossBackward)) {
    // Class weights come after the labels. They enter the sum in another form.
    if (tensor.place.argument > rule->rows_from + 1)
      return rule->kind == Kind::kLossBackward || is_split();
    if (leading.size() != 1 || sizes[0] != rows) return false;
    operand.role = Operand::Role::kColumn;
    operand.strides[0] = strides[0];
    return true;
  }
  if (sizes.size() == 1)
    return is_elementwise || (rule->dim == RowRule::kAbsent && tensor.place.argument > 0);

  if (sizes.size() > leading.size() + 1 || !is_in_order(tensor)) return false;
  // Otherwise a sum may go through several rows at once, and add in another order.
  if (rule->reduces && !is_split() && (strides.back() != 1 || std::ranges::count(strides, 0) > 0))
    return false;
  operand.role = Operand::Role::kRows;
  const std::size_t missing = leading.size() + 1 - sizes.size();
  for (std::size_t d = 0; d < leading.size(); ++d) {
    const std::int64_t size = d < missing ? 1 : sizes[d - missing];
    if (size != leading[d] && !(is_elementwise && size == 1)) return false;
    if (size > 1) operand.strides[d] = strides[d - missing];
  }
  return is_elementwise || missing == 0;
}

// Each index of the dimensions before the sliced one gets a segment, and the slice is its window.
bool RowLayout::add_sliced_gradient(const TensorArgument& gradient,
                                    std::span<const c10::IValue> arguments) {
  const auto numbers = arguments.subspan(rule->dim);  // The dimension, start, end and step.
  if (!std::ranges::all_of(numbers, &c10::IValue::isInt) || numbers[3].toInt() != 1) return false;
  const std::int64_t dim =
      numbers[0].toInt() + (numbers[0].toInt() < 0 ? std::ssize(leading) + 1 : 0);
  if (dim < 0 || dim >= std::ssize(leading)) return false;
  const auto clamp = [&](std::int64_t index) {
    return std::clamp<std::int64_t>(index < 0 ? index + leading[dim] : index, 0, leading[dim]);
  };
  const RowRange slice{clamp(numbers[1].toInt()), clamp(numbers[2].toInt())};
  Sizes sizes = leading;
  sizes[dim] = slice.size();
  sizes.push_back(width);
  std::int64_t stride = 1;
  if (gradient.layout.sizes_arrayref() != c10::IntArrayRef(sizes)) return false;
  for (std::size_t d = sizes.size(); d-- > 0; stride *= sizes[d]) {
    if (sizes[d] > 1 && gradient.layout.stride_at(d) != stride) return false;
  }
  const std::int64_t inner = std::accumulate(leading.begin() + dim + 1, leading.end(),
                                             std::int64_t{1}, std::multiplies<>());
  window = {slice.begin * inner, slice.end * inner};
  merged_ = {rows / (leading[dim] * inner), leading[dim] * inner};
  operands_.push_back({gradient, Operand::Role::kRows, {window.size() * width, width}});
  return window.size() > 0;
}

void RowLayout::merge_dimensions() {
  c10::SmallVector<Sizes, 3> strides(operands_.size());
  for (std::size_t d = 0; d < leading.size(); ++d) {
    if (leading[d] == 1) continue;
    bool continues = !merged_.empty();
    for (std::size_t i = 0; continues && i < operands_.size(); ++i) {
      continues = strides[i].back() == operands_[i].strides[d] * leading[d];
    }
    if (!continues) merged_.push_back(1);
    merged_.back() *= leading[d];
    for (std::size_t i = 0; i < operands_.size(); ++i) {
      (continues ? strides[i].back() : strides[i].emplace_back()) = operands_[i].strides[d];
    }
  }
  for (std::size_t i = 0; i < operands_.size(); ++i) operands_[i].strides = strides[i];
  if (!merged_.empty()) window = {0, merged_.back()};
}

bool RowLayout::keeps_the_bits(c10::Device device, std::span<const c10::IValue> arguments) {
  const bool divides_by_count = rule->mean_of_loss != RowRule::kAbsent &&
                                arguments[rule->mean_of_loss].toInt() == at::Reduction::Mean;
  const bool has_one_type = std::ranges::all_of(
      operands_, [&](const Operand& one) { return one.whole.type == operands_[0].whole.type; });
  if (window.size() < kLeastPiecesInASegment * least_rows ||
      (divides_by_count && !(rule->is_squared_error && has_one_type)) ||
      !std::ranges::all_of(operands_, [&](const Operand& one) { return keeps_its_kernel(one); })) {
    return false;
  }
  if (!device.is_cpu() && rule->kind == Kind::kAlongRows) {
    if (merged_.size() > 1 && width % kElementsThatAlign != 0) return false;
    if (rule->reduces && width >= kWidthOfSplitSums) return false;
  }
  return leaves_no_tail(1) && leaves_no_tail(rows);
}

// Whether a tile of the operand leads to the same code as the whole of it.
bool RowLayout::keeps_its_kernel(const Operand& operand) const {
  if (rule->kind != Kind::kElementwise || operand.role != Operand::Role::kRows) return true;
  const std::int64_t columns = operand.whole.layout.sizes_arrayref().back();
  const std::int64_t step = operand.whole.layout.strides_arrayref().back();
  // Rows that follow each other only within a segment make a contiguous tile of a tensor with gaps.
  if (rule->needs_contiguous && columns == width && step == 1 && operand.strides.back() == width &&
      operand.whole.viewed_bytes().size() != rows * width * operand.whole.item_bytes()) {
    return false;
  }
  // A result that is made like its input gets even the strides of dimensions of size 1.
  if (rule->may_copy_strides && has_odd_strides_of_no_extent(operand.whole)) return false;
  // One number for each segment would look like a scalar, which may then skip a rounding.
  const bool looks_like_a_scalar =
      (columns == 1 || step == 0) && operand.strides.back() == 0 &&
      std::ranges::any_of(operand.strides, [](std::int64_t stride) { return stride != 0; });
  return !looks_like_a_scalar ||
         (c10::isFloatingType(operand.whole.type.toScalarType()) && !rule->has_scalar_tail);
}

// However PyTorch shares so many elements among its threads, each gets whole vectors.
bool RowLayout::leaves_no_tail(std::int64_t piece_rows) const {
  constexpr std::int64_t kVectors = 64;
  constexpr std::int64_t kLeastShared = 16384;
  constexpr std::int64_t kGrain = 32768;
  if (threads_ == 0) return true;
  const std::int64_t elements = piece_rows * width;
  const std::int64_t used = std::min<std::int64_t>(threads_, (elements + kGrain - 1) / kGrain);
  return width % kVectors == 0 &&
         (elements < kLeastShared ||
          (elements % (kVectors * threads_) == 0 && elements % (kVectors * used) == 0));
}

c10::SmallVector<RowRange, 2> RowLayout::pieces_for(RowRange wanted) const {
  c10::SmallVector<RowRange, 2> pieces;
  for (std::int64_t row = wanted.begin; row < wanted.end; row = pieces.back().end) {
    const std::int64_t segment = row - row % merged_.back();
    const RowRange inside{segment + window.begin, segment + window.end};
    if (row < inside.begin || row >= inside.end) {
      pieces.push_back({row, std::min(wanted.end, row < inside.begin ? inside.begin
                                                                     : segment + merged_.back())});
      continue;
    }
    if (is_split()) {
      const std::int64_t begin = row - (row - segment) % block_rows;
      pieces.push_back({begin, std::min(begin + block_rows, inside.end)});
      continue;
    }
    const std::int64_t end = inside.begin + engine::round_up(wanted.end - inside.begin, least_rows);
    RowRange piece{row - (row - inside.begin) % least_rows, std::min(end, inside.end)};
    if (piece.size() < least_rows) piece.begin -= least_rows;
    if (threads_ > 0) piece.begin = row;
    while (!leaves_no_tail(piece.size())) --piece.end;
    pieces.push_back(piece);
  }
  return pieces;
}

bool RowLayout::is_blank(RowRange piece) const {
  const std::int64_t row = piece.begin % merged_.back();
  return row < window.begin || row >= window.end;
}

TensorArgument RowLayout::tile_of(std::size_t tensor, RowRange piece) const {
  const Operand& operand = operands_[tensor];
  TensorArgument tile = operand.whole;
  tile.requires_grad = false;
  if (operand.role == Operand::Role::kWhole) return tile;
  std::int64_t row = piece.begin - window.begin;
  for (std::size_t d = merged_.size(); d-- > 0; row /= merged_[d])
    tile.offset += row % merged_[d] * operand.strides[d];
  const bool is_matrix = operand.role == Operand::Role::kMatrixOfBatch;
  Sizes sizes{is_matrix ? operand.whole.layout.size_at(1) : piece.size()};
  Sizes strides{is_matrix ? operand.whole.layout.stride_at(1) : operand.strides.back()};
  if (operand.role != Operand::Role::kColumn) {
    sizes.push_back(operand.whole.layout.sizes_arrayref().back());
    strides.push_back(operand.whole.layout.strides_arrayref().back());
  }
  tile.layout.set_sizes(sizes);
  tile.layout.set_strides(strides);
  return tile;
}

std::pair<std::int64_t, bool> RowLayout::target_of(RowRange piece) const {
  const TensorArgument target = tile_of(operands_.size() - 1, piece);
  return {target.offset, target.layout.stride_at(0) != 0};
}

}  // namespace dtr::runtime
