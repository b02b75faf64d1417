#include "runtime/tiles/row_description.h"

#include <ATen/Parallel.h>
#include <ATen/core/Reduction.h>
#include <c10/core/impl/COW.h>
#include <c10/util/accumulate.h>

#include <algorithm>

#include "runtime/tiles/row_check.h"

namespace dtr::runtime {
namespace {

using operators::is_ordinary;

// Tiles take this part of a tensor's size in all, but no more than keeps a device busy.
constexpr Bytes kScratchParts = 8;
constexpr Bytes kTilesAtOnce = 12;  // In a usual chain, with the kernels' temporary ones.
constexpr Bytes kMostScratchOnCpu = Bytes{32} << 20;
constexpr Bytes kMostScratchOnAccelerator = Bytes{768} << 20;

// A block of so many rows, and at least so many bytes, keeps a product at its full speed.
constexpr std::int64_t kBlockRowsOnCpu = 512;
constexpr std::int64_t kBlockRowsOnAccelerator = 2048;
constexpr Bytes kBlockBytesOnCpu = Bytes{2} << 20;
constexpr Bytes kBlockBytesOnAccelerator = Bytes{256} << 20;
constexpr std::int64_t kLeastBlocks = 4;

Bytes size_of(c10::ScalarType type) { return static_cast<Bytes>(c10::elementSize(type)); }

Bytes bytes_of(const Argument& argument) { return static_cast<Bytes>(argument.tensor().nbytes()); }

// Tiles are gathered into a dense, unpinned tensor in row-major order, so the call must ask for no
// other.
bool has_usual_options(const Call& call) {
  const auto& arguments = call.info.handle.schema().arguments();
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::string& name = arguments[i].name();
    const c10::IValue& value = call.values[i];
    if (value.isNone()) continue;
    if (name == "memory_format" && value.toMemoryFormat() != c10::MemoryFormat::Preserve &&
        value.toMemoryFormat() != c10::MemoryFormat::Contiguous) {
      return false;
    }
    if ((name == "layout" && value.toLayout() != c10::kStrided) ||
        (name == "pin_memory" && value.toBool()))
      return false;
    if (name == "normalized_shape" && value.toListRef().size() != 1) return false;
  }
  return true;
}

// The CPU multiplies and adds in one step in its vectors, and not always in the rest.
bool has_multiplier(const Call& call) {
  if (call.info.row_rule->has_scalar_tail) return false;  // Then no rest is allowed anyway.
  const auto alpha = call.info.handle.schema().argumentIndexWithName("alpha");
  return alpha && !call.values[*alpha].toScalar().equal(1) &&
         !call.values[*alpha].toScalar().equal(1.0);
}

// A write must fill its storage, so that a tile of the one is a tile of the other.
bool writes_simply(const Call& call, const RowLayout& layout) {
  const Argument& target = call.tensors.front();
  const bool is_alone = std::ranges::count(call.tensors, target.storage(), &Argument::storage) == 1;
  return is_alone && target.impl().is_contiguous() && bytes_of(target) == target.storage_bytes() &&
         target.impl().numel() == layout.rows * layout.width &&
         std::cmp_equal(target.impl().dim(), layout.leading.size() + 1);
}

bool is_usual_float(c10::ScalarType type) {
  return type == c10::kFloat || type == c10::kBFloat16 || type == c10::kHalf ||
         type == c10::kDouble;
}

// Others, such as float8 and uint16, have few kernels and no rules of promotion.
bool has_usual_type(const Argument& argument) {
  const c10::ScalarType type = argument.tensor().scalar_type();
  return is_usual_float(type) || type == c10::kBool || type == c10::kByte ||
         (c10::isIntegralType(type, /*includeBool=*/false) && c10::isSignedType(type));
}

// The type of all its tensors together, and of a number only if that brings in fractions.
c10::ScalarType promoted_type(const Call& call) {
  c10::ScalarType type = c10::kBool;
  for (const Argument& argument : call.tensors) {
    if (argument.impl().dim() > 0) type = c10::promoteTypes(type, argument.tensor().scalar_type());
  }
  for (const c10::IValue& value : call.values) {
    if (c10::isFloatingType(type)) break;
    const at::Tensor number = value.isTensor() ? value.toTensor() : at::Tensor();
    if (value.isDouble() || (number.defined() && number.is_floating_point())) {
      const bool has_own_type =
          number.defined() && !number.unsafeGetTensorImpl()->is_wrapped_number();
      type = has_own_type ? number.scalar_type() : c10::get_default_dtype_as_scalartype();
    } else if (value.isInt() || (number.defined() && number.scalar_type() != c10::kBool)) {
      type = c10::kLong;
    }
  }
  return type;
}

// Undefined unless it is a floating-point type or a truth value, which rules out errors such as
// division by zero. A wrong guess only makes the engine's figures wrong.
c10::ScalarType type_of_result(const Call& call, const RowRule& rule) {
  if (rule.is_predicate) return c10::kBool;
  const bool is_elementwise = rule.kind == RowRule::Kind::kElementwise;
  c10::ScalarType type = is_elementwise && !call.info.is_mutable && rule.type == RowRule::kAbsent
                             ? promoted_type(call)
                             : call.tensors.front().tensor().scalar_type();
  if (rule.type != RowRule::kAbsent && !call.values[rule.type].isNone())
    type = call.values[rule.type].toScalarType();
  if (OperatorInfo::is_set(rule.half_to_float, call.values)) type = c10::kFloat;
  return is_usual_float(type) || (is_elementwise && type == c10::kBool)
             ? type
             : c10::ScalarType::Undefined;
}

std::int64_t width_of_result(const Call& call, const RowLayout& layout) {
  if (layout.result_width > 0) return layout.result_width;
  for (const Argument& argument : call.tensors) {
    if (argument.place.argument == layout.rule->columns) return argument.impl().size(-1);
  }
  return layout.rule->reduces ? 1 : layout.width;
}

// Kernels copy an input that is not in the form they need.
Bytes workspace_of(const Call& call, const Circumstances& at, const RowRule& rule,
                   c10::ScalarType type) {
  Bytes bytes = rule.temporaries * call.tensors.front().impl().numel() * size_of(type);
  for (const Argument& argument : call.tensors) {
    const bool is_packed = rule.kind == RowRule::Kind::kAlongRows && !rule.reduces &&
                           !rule.checks_values && !argument.impl().is_contiguous();
    const bool is_cast = rule.kind == RowRule::Kind::kElementwise &&
                         rule.type == RowRule::kAbsent && !rule.is_predicate &&
                         at.device.is_cpu() && argument.tensor().is_floating_point() &&
                         argument.tensor().scalar_type() != type;
    const bool is_widened = rule.adds_up && argument.tensor().scalar_type() != type;
    if (is_packed || is_cast || is_widened) bytes += argument.impl().numel() * size_of(type);
  }
  return bytes;
}

}  // namespace

Bytes estimate_result_bytes(const Call& call) {
  const RowRule::Kind kind = call.info.row_rule->kind;
  if (call.tensors.size() < 2 ||
      call.tensors.any([](const Argument& a) { return !is_ordinary(a.impl()); })) {
    return 0;
  }
  const c10::TensorImpl& last = call.tensors.back().impl();
  const c10::TensorImpl& other = call.tensors[call.tensors.size() - 2].impl();
  if (kind == RowRule::Kind::kProduct) {
    if (other.dim() < 2 || last.dim() < 2 || other.strides().back() > 1) return 0;
    return other.numel() / std::max<std::int64_t>(other.sizes().back(), 1) * last.sizes().back() *
           static_cast<Bytes>(last.itemsize());
  }
  if (kind != RowRule::Kind::kElementwise) return 0;
  Bytes bytes = sizeof(float);
  for (std::int64_t d = 1; d <= std::max(last.dim(), other.dim()); ++d) {
    const auto size = [&](const c10::TensorImpl& one) {
      return d <= one.dim() ? one.sizes()[one.dim() - d] : 1;
    };
    bytes *= std::max(size(last), size(other));
  }
  return bytes;
}

RowDescription::RowDescription(const Call& call, const Circumstances& at, bool is_any_size)
    : call_(call), at_(at), rule_(*call.info.row_rule), is_any_size_(is_any_size) {
  for (const Argument& argument : call.tensors) {
    if (!is_ordinary(argument.impl()) || !argument.is_on(at.device) || !has_usual_type(argument) ||
        c10::impl::cow::is_cow_data_ptr(argument.storage()->_mutable_data_ptr_no_checks()) ||
        checkpoint_tensor::ByteRange::viewed_by(argument.impl()).end > argument.storage_bytes()) {
      return;
    }
    tensors_.emplace_back(argument.impl(), argument.place);
  }
  for (const c10::IValue& value : call.values) {
    const bool is_number =
        value.isTensor() && value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
    options_.push_back(!value.isTensor() ? value
                       : is_number       ? c10::IValue(value.toTensor().is_complex()
                                                           ? c10::Scalar(c10::complex<double>())
                                                           : c10::Scalar(0))
                                         : c10::IValue());
  }
  const bool may_race = at.stream && rule_.racy_index != RowRule::kAbsent &&
                        call.values[rule_.racy_index].toTensor().size(-1) != 1;
  if (!tensors_.empty() && !may_race && has_usual_options(call))
    type_ = type_of_result(call, rule_);
}

std::optional<RowLayout> RowDescription::find_layout(std::int64_t block_rows) const {
  if (type_ == c10::ScalarType::Undefined) return std::nullopt;
  auto layout =
      RowLayout::find(rule_, tensors_, options_, at_.device, at::get_num_threads(), block_rows);
  return layout && call_.info.is_mutable && !writes_simply(call_, *layout) ? std::nullopt : layout;
}

// All but the scratch.
engine::RowInfo RowDescription::count_bytes(const RowLayout& layout) const {
  const std::int64_t width = width_of_result(call_, layout);
  const Bytes result = layout.rows * width * size_of(type_);
  const Bytes workspace = workspace_of(call_, at_, rule_, type_);
  if (layout.sum_sizes) {
    const Bytes sums = c10::multiply_integers(*layout.sum_sizes);
    const Bytes terms = rule_.reduction != RowRule::kAbsent ? layout.rows * layout.width : 0;
    const Bytes in_float = c10::isReducedFloatingType(type_) ? sums * size_of(c10::kFloat) : 0;
    return {.whole_bytes = (sums + terms) * size_of(type_) + workspace,
            .narrow_bytes = sums * size_of(type_) + in_float};
  }
  const bool gathers_terms = rule_.reduction != RowRule::kAbsent &&
                             call_.values[rule_.reduction].toInt() != at::Reduction::None;
  const bool is_narrow =
      gathers_terms || (rule_.kind == RowRule::Kind::kProduct && width < layout.width);
  const bool is_plain_already = call_.info.is_mutable && !call_.tensors.front().is_recomputable();
  return {.result_bytes = width == layout.width && !is_narrow && !is_plain_already ? result : 0,
          .whole_bytes = call_.info.is_mutable ? 0 : result + workspace,
          .narrow_bytes = is_narrow ? result : 0};
}

engine::RowInfo RowDescription::as_exact() const {
  const auto layout = rule_.kind == RowRule::Kind::kProduct ? std::nullopt : find_layout(0);
  if (!layout || has_multiplier(call_) ||
      differs_by_rows(call_.info.name, *layout, tensors_, at_.device))
    return {};
  engine::RowInfo rows = count_bytes(*layout);
  Bytes extent = std::max(rows.result_bytes, rows.narrow_bytes);
  for (const Argument& argument : call_.tensors) extent = std::max(extent, bytes_of(argument));
  const Bytes least_tile =
      layout->least_rows * layout->width * std::max<Bytes>(sizeof(float), size_of(type_));
  const Bytes most_scratch = at_.device.is_cpu() ? kMostScratchOnCpu : kMostScratchOnAccelerator;
  rows.scratch_bytes =
      std::max(std::min(extent / kScratchParts, most_scratch), kTilesAtOnce * least_tile);
  const bool is_too_small = extent < kLeastBytesToTile || rows.scratch_bytes > extent;
  return is_too_small && !is_any_size_ ? engine::RowInfo() : rows;
}

engine::SplitInfo RowDescription::as_split() const {
  const auto layout = find_layout(/*block_rows=*/1);
  if (!layout) return {};
  engine::SplitInfo split{.rows = count_bytes(*layout)};
  // Tiles spare only what can be evicted: the result, and the inputs that it reads by rows.
  split.wide_bytes = split.rows.result_bytes;
  if (rule_.reduction != RowRule::kAbsent)
    split.wide_bytes = layout->rows * layout->width * size_of(type_);
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    const Argument& argument = call_.tensors[i];
    if (layout->has_rows(i) && (is_any_size_ || argument.is_recomputable()))
      split.wide_bytes =
          std::max(split.wide_bytes, std::min(bytes_of(argument), argument.storage_bytes()));
  }
  if (split.wide_bytes < kLeastBytesToTile && !is_any_size_) return {};
  // A product's result is soon followed by another of its size, and by its gradient.
  const bool is_followed = rule_.kind == RowRule::Kind::kProduct && !at_.position.in_backward;
  split.plain_bytes = split.rows.whole_bytes + (is_followed ? 2 * split.rows.result_bytes : 0);
  split.row_bytes = layout->width * std::max<Bytes>(sizeof(float), size_of(type_));
  if (rule_.kind == RowRule::Kind::kProduct && !layout->sum_sizes)
    split.weight_bytes = call_.tensors.back().impl().numel() * size_of(c10::kFloat);
  const bool is_cpu = at_.device.is_cpu();
  split.most_rows =
      std::min(std::max(is_cpu ? kBlockRowsOnCpu : kBlockRowsOnAccelerator,
                        (is_cpu ? kBlockBytesOnCpu : kBlockBytesOnAccelerator) / split.row_bytes),
               layout->rows / kLeastBlocks);
  split.rows.waits = at_.position.in_backward && at_.follows_from_gradients &&
                     split.rows.narrow_bytes > 0 && rule_.reduction == RowRule::kAbsent;
  return split;
}

}  // namespace dtr::runtime
