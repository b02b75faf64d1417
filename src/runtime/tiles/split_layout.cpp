// The layouts that only split calls have: of products, and of sums across rows.
#include <algorithm>
#include <numeric>

#include "runtime/tiles/row_layout.h"

namespace dtr::runtime {
namespace {

TensorArgument transposed(TensorArgument matrix) {
  const std::size_t last = matrix.layout.size() - 1;
  std::swap(matrix.layout.size_at(last), matrix.layout.size_at(last - 1));
  std::swap(matrix.layout.stride_at(last), matrix.layout.stride_at(last - 1));
  return matrix;
}

// A born-evicted product runs no kernel that would find its errors.
bool can_be_multiplied(std::span<const TensorArgument> tensors, std::size_t dimensions) {
  const auto is_sound = [&](const TensorArgument& one) {
    return one.type == tensors[0].type && c10::isFloatingType(one.type.toScalarType()) &&
           !one.keys.has(c10::DispatchKey::Negative) &&
           std::ranges::count(one.layout.sizes_arrayref(), 0) == 0;
  };
  const auto left = tensors[tensors.size() - 2].layout.sizes_arrayref();
  const auto right = tensors.back().layout.sizes_arrayref();
  return std::ranges::all_of(tensors, is_sound) && left.size() == dimensions &&
         right.size() == dimensions && left.back() == right[dimensions - 2] &&
         (dimensions == 2 || left[0] == right[0]);
}

}  // namespace

// The rows are those of the left factor, unless that is transposed as in a weight's gradient. Then
// they are those of both factors, and the result adds up their blocks' products.
bool RowLayout::add_factors(std::span<const TensorArgument> tensors) {
  const std::size_t dimensions = rule->is_batched ? 3 : 2;
  if (tensors.size() < 2 || !can_be_multiplied(tensors, dimensions)) return false;
  const TensorArgument& left = tensors[tensors.size() - 2];
  const TensorArgument& right = tensors.back();
  const bool adds_up =
      left.layout.stride_at(dimensions - 2) == 1 && left.layout.stride_at(dimensions - 1) > 1;
  const TensorArgument first = adds_up ? transposed(left) : left;
  const c10::IntArrayRef sizes = first.layout.sizes_arrayref();
  leading.assign(sizes.begin(), sizes.end() - 1);
  rows = std::accumulate(leading.begin(), leading.end(), std::int64_t{1}, std::multiplies<>());
  result_width = right.layout.sizes_arrayref().back();
  width = std::max(sizes.back(), result_width);

  if (tensors.size() == 3) {  // What addmm adds.
    const c10::IntArrayRef added = tensors[0].layout.sizes_arrayref();
    if (adds_up || added.size() > 2 || (!added.empty() && added.back() != result_width))
      return false;
    if (added.size() < 2 || added[0] == 1) {
      operands_.push_back({tensors[0], Operand::Role::kWhole, {0}});
    } else if (!add_operand(tensors[0])) {
      return false;
    }
  }
  if (!add_operand(first)) return false;
  if (adds_up) {
    const c10::IntArrayRef left_sizes = left.layout.sizes_arrayref();
    sum_sizes.emplace(left_sizes.begin(), left_sizes.end()).back() = result_width;
    if (!add_operand(right)) return false;
    add_target(right, rule->is_batched ? Sizes{1, 0} : Sizes{0});
  } else if (rule->is_batched) {
    operands_.push_back({right, Operand::Role::kMatrixOfBatch, {right.layout.stride_at(0), 0}});
  } else {
    operands_.push_back({right, Operand::Role::kWhole, {0}});
  }
  return true;
}

bool RowLayout::add_target_of_sum(const TensorArgument& terms,
                                  std::span<const c10::IValue> arguments) {
  if (!is_split()) return false;
  const auto dimensions = std::ssize(leading) + 1;
  const bool names_some = rule->dim != RowRule::kAbsent && arguments[rule->dim].isIntList() &&
                          !arguments[rule->dim].toIntList().empty();
  c10::SmallVector<bool, 4> is_summed(dimensions, !names_some);
  for (std::int64_t dim : names_some ? arguments[rule->dim].toDimVector() : at::DimVector()) {
    dim += dim < 0 ? dimensions : 0;
    if (dim < 0 || dim >= dimensions || std::exchange(is_summed[dim], true)) return false;
  }
  const bool keeps_dimensions = rule->dim != RowRule::kAbsent && arguments[rule->dim + 1].toBool();
  Sizes& sizes = sum_sizes.emplace();
  for (std::int64_t d = 0; d < dimensions; ++d) {
    const std::int64_t size = d + 1 < dimensions ? leading[d] : width;
    if (!is_summed[d] || keeps_dimensions) sizes.push_back(is_summed[d] ? 1 : size);
  }
  result_width = is_summed.back() ? 1 : width;
  Sizes strides(leading.size(), 0);
  std::int64_t stride = 1;
  for (std::size_t d = leading.size(); d-- > 0;) {
    if (!is_summed[d]) strides[d] = std::exchange(stride, stride * leading[d]);
  }
  add_target(terms, std::move(strides));
  return true;
}

// The result's rows stand as a last operand, so that a segment has one stride in them too.
void RowLayout::add_target(const TensorArgument& like, Sizes strides) {
  operands_.push_back({like, Operand::Role::kColumn, std::move(strides)});
  operands_.back().whole.offset = 0;
}

}  // namespace dtr::runtime
