#include "operators/reproducibility.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <torch/version.h>

#include <algorithm>

#include "checkpoint_tensor/byte_range.h"
#include "replay/recipe.h"

namespace dtr::operators {
namespace {

// From this k, the topk kernels of torch/_native let ties claim their places with atomics.
constexpr bool kTopKRaces = TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR > 11;
constexpr std::int64_t kLeastRacyK = 33;

struct Operand {
  const c10::TensorImpl* impl;
  const c10::StorageImpl* storage;
  checkpoint_tensor::ByteRange range;
  int element;  // Its index in a list.
  bool is_written;
};

// The stride in bytes and the size of each dimension that has several elements.
auto dimensions_of(const c10::TensorImpl& impl) {
  c10::SmallVector<std::pair<std::int64_t, std::int64_t>, 6> dimensions;
  const auto item = static_cast<std::int64_t>(impl.itemsize());
  for (std::int64_t d = 0; d < impl.dim(); ++d) {
    if (impl.size(d) > 1) dimensions.emplace_back(impl.stride(d) * item, impl.size(d));
  }
  return dimensions;
}

// Whether two elements may share an address, as those of unfold's windows do.
bool may_overlap_itself(const c10::TensorImpl& impl) {
  if (impl.is_contiguous()) return false;
  auto dimensions = dimensions_of(impl);
  std::ranges::sort(dimensions);
  std::int64_t reach = 0;
  for (const auto& [stride, size] : dimensions) {
    if (stride <= reach) return true;
    reach += stride * (size - 1);
  }
  return false;
}

// How many bytes of each row a view spans, if its storage is read as rows of that length.
std::int64_t width_in_rows(const c10::TensorImpl& impl, std::int64_t row) {
  auto width = static_cast<std::int64_t>(impl.itemsize());
  for (const auto& [stride, size] : dimensions_of(impl)) {
    if (stride % row != 0) width += stride * (size - 1);
  }
  return width;
}

// Whether two views interleave without meeting, as y[:, :1] and y[:, 1:] do.
// REQUIRES: `second` does not begin before `first`.
bool are_in_separate_columns(const Operand& first, const Operand& second) {
  DTR_REQUIRE(first.range.begin <= second.range.begin);
  return std::ranges::any_of(dimensions_of(*first.impl), [&](const auto& dimension) {
    const std::int64_t row = dimension.first;
    if (row == 0) return false;
    const std::int64_t shift = (second.range.begin - first.range.begin) % row;
    return width_in_rows(*first.impl, row) <= shift &&
           shift + width_in_rows(*second.impl, row) <= row;
  });
}

// Whether each element is read only for its own result, as in y.mul_(y).
bool is_elementwise_in_place(const OperatorInfo& info, const Operand& a, const Operand& b) {
  // `x[i] += y` ends by copying x[i] onto itself.
  const bool is_elementwise = info.is_pointwise || info.has(kElementwise);
  return is_elementwise && a.is_written != b.is_written && a.element == b.element &&
         a.range == b.range && a.impl->sizes() == b.impl->sizes() &&
         dimensions_of(*a.impl) == dimensions_of(*b.impl);
}

bool may_write_into_another(const OperatorInfo& info, std::span<Operand> operands) {
  // A foreach call has thousands of operands. In this order only neighbors can meet.
  std::ranges::sort(operands, {}, [](const Operand& operand) {
    return std::pair(reinterpret_cast<std::uintptr_t>(operand.storage), operand.range.begin);
  });
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const Operand& first = operands[i];
    for (const Operand& second : operands.subspan(i + 1)) {
      if (second.storage != first.storage || second.range.begin >= first.range.end) break;
      if ((first.is_written || second.is_written) && !are_in_separate_columns(first, second) &&
          !is_elementwise_in_place(info, first, second)) {
        return true;
      }
    }
  }
  return false;
}

// Whether a call may write an address twice, or read one that it writes for another element.
// PyTorch refuses only the plainest such calls. In the others the order of the threads decides.
// Only PyTorch's own operators are checked for overlap between arguments. Other kernels often work
// in place on purpose, and whoever allows their replay promises that they repeat.
bool has_overlapping_writes(const OperatorInfo& info, std::span<const c10::IValue> arguments) {
  c10::SmallVector<Operand, 4> operands;
  bool overlaps_itself = false;
  replay::for_each_tensor(arguments, [&](const at::Tensor& tensor, replay::Place place) {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (!is_ordinary(impl) || impl.numel() == 0) return;
    const bool is_written = info.declared_writes[place.argument];
    overlaps_itself = overlaps_itself || (is_written && may_overlap_itself(impl));
    operands.push_back({&impl, checkpoint_tensor::peek_storage(impl),
                        checkpoint_tensor::ByteRange::viewed_by(impl), place.element, is_written});
  });
  return overlaps_itself || (info.is_builtin && may_write_into_another(info, operands));
}

// Integers have no rounding, unless the operator is told to compute in another type.
bool computes_in_integers(const OperatorInfo& info, std::span<const c10::IValue> arguments) {
  bool integers = info.dtype == OperatorInfo::kAbsent || arguments[info.dtype].isNone() ||
                  c10::isIntegralType(arguments[info.dtype].toScalarType(), /*includeBool=*/true);
  replay::for_each_tensor(arguments, [&](const at::Tensor& tensor, auto /*place*/) {
    integers = integers && c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true);
  });
  return integers;
}

// If all threads bring the same number to an element, their order does not matter.
bool writes_one_value(const OperatorInfo& info, std::span<const c10::IValue> arguments) {
  if (info.source == OperatorInfo::kAbsent) return false;
  const c10::IValue& source = arguments[info.source];
  return !source.isTensor() || source.toTensor().numel() == 1;
}

bool never_races(const OperatorInfo& info, c10::Device on, std::span<const c10::IValue> arguments) {
  if (on.is_meta()) return true;
  if (info.has(kAlwaysRacy) || (info.has_unknown_kernel && !on.is_cpu())) return false;
  const auto is_serial = [&] { return on.is_cpu() && at::get_num_threads() == 1; };
  if (info.is_mutable && has_overlapping_writes(info, arguments)) return is_serial();
  if (info.quirks < kRacyOnAccelerator) return true;
  const at::Context& context = at::globalContext();
  const bool deterministic =
      context.deterministicAlgorithms() && !context.deterministicAlgorithmsWarnOnly();
  if (on.is_cpu()) {
    return !info.has(kRacyOnThreads) || is_serial() ||
           (deterministic && !info.has(kAlwaysRacyOnAccelerator));
  }
  if (info.has(kConvolution) && !info.has(kBackward)) {
    return !info.is_transposed(arguments) || deterministic || context.deterministicCuDNN();
  }
  if (info.has(kSelects)) {
    const bool is_many = kTopKRaces && arguments[info.selected].toInt() >= kLeastRacyK;
    return deterministic || !(is_many || OperatorInfo::is_set(info.replacement, arguments));
  }
  if (info.has(kRacesOnlyInRounding) && computes_in_integers(info, arguments)) return true;
  if (info.has(kRacesOnlyAmongValues) && writes_one_value(info, arguments)) return true;
  return !info.has(kAlwaysRacyOnAccelerator) && (!info.has(kRacyOnAccelerator) || deterministic);
}

// A write makes a new value with another producer, so this one still holds what the sort returned.
bool is_order_of_a_vector(const engine::Value& value) {
  if (value.producer == nullptr) return false;
  const engine::Operator& sort = *value.producer;
  const replay::Recipe& recipe = replay::Recipe::of(sort);
  constexpr int kIndices = 1;  // Among its results.
  return recipe.sorts_a_vector && sort.outputs[sort.outputs.size() - 1].value == &value &&
         recipe.results.back() == kIndices;
}

bool is_part_of_a_permutation(const Argument& index) {
  return index.tracked() != nullptr && index.tensor().scalar_type() == c10::kLong &&
         index.impl().is_contiguous() && !index.impl().is_neg() &&
         is_order_of_a_vector(*index.tracked()->value);
}

// A scatter is racy only if two of its indices are equal. Those of a permutation never are:
//
//     order = expert_ids.argsort()
//     y = empty_like(x).index_copy_(0, order, x)   # Each row is written once, so this is recorded.
bool scatters_by_permutation(const Call& call) {
  if (!call.info.has(kRacesOnlyOnRepeatedIndices)) return false;
  const auto is_index = [&](const Argument& a) { return a.place.argument == call.info.index; };
  return std::ranges::count_if(call.tensors, is_index) == 1 &&
         is_part_of_a_permutation(*std::ranges::find_if(call.tensors, is_index)) &&
         !call.info.accumulates(call.values) && !has_overlapping_writes(call.info, call.values);
}

}  // namespace

bool is_reproducible(const Call& call, c10::Device device) {
  return never_races(call.info, device, call.values) || scatters_by_permutation(call);
}

}  // namespace dtr::operators
