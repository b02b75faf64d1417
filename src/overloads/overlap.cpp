#include "overloads/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "checkpoint_tensor/byte_range.h"
#include "overloads/arguments.h"
#include "replay/stack.h"

namespace dtr::overloads {
namespace {

// The stride and the size of each dimension that has several elements.
using Dimensions = c10::SmallVector<std::pair<std::int64_t, std::int64_t>, 6>;

Dimensions dimensions_of(const c10::TensorImpl& impl) {
  Dimensions dimensions;
  for (std::int64_t d = 0; d < impl.dim(); ++d) {
    if (impl.size(d) > 1) dimensions.emplace_back(impl.stride(d), impl.size(d));
  }
  return dimensions;
}

// Whether two elements may share an address, as those of unfold's windows do.
bool may_overlap(Dimensions dimensions) {
  std::ranges::sort(dimensions);
  std::int64_t reach = 0;
  for (const auto& [stride, size] : dimensions) {
    if (stride <= reach) return true;
    reach += stride * (size - 1);
  }
  return false;
}

bool may_write_into(const OperatorInfo& info, const c10::TensorImpl& target,
                    const c10::TensorImpl& other) {
  if (!target.unsafe_storage().is_alias_of(other.unsafe_storage())) return false;
  const auto written = checkpoint_tensor::ByteRange::viewed_by(target);
  const auto read = checkpoint_tensor::ByteRange::viewed_by(other);
  if (written.end <= read.begin || read.end <= written.begin) return false;

  if (target.dtype() != other.dtype() || target.sizes() != other.sizes() ||
      target.strides() != other.strides()) {
    return true;
  }
  const std::int64_t shift = std::abs(target.storage_offset() - other.storage_offset());
  // `x[i] += y` ends by copying x[i] onto itself.
  if (shift == 0) return !info.is_pointwise && info.name != "aten::copy_";
  // Two equal views at a distance are one view with a further dimension.
  Dimensions both = dimensions_of(target);
  both.emplace_back(shift, 2);
  return may_overlap(std::move(both));
}

}  // namespace

bool has_overlapping_writes(const OperatorInfo& info, std::span<const c10::IValue> arguments) {
  bool found = false;
  replay::for_each_tensor(arguments, [&](const at::Tensor& tensor, replay::Place place) {
    const c10::TensorImpl& target = *tensor.unsafeGetTensorImpl();
    if (found || !info.declared_writes[place.argument] || !is_ordinary(target)) return;
    found = !target.is_contiguous() && may_overlap(dimensions_of(target));
    // Other kernels often work in place on purpose, and are trusted to repeat.
    if (!info.is_builtin) return;
    replay::for_each_tensor(arguments, [&](const at::Tensor& other, replay::Place other_place) {
      const c10::TensorImpl& impl = *other.unsafeGetTensorImpl();
      found = found || (other_place.argument != place.argument && is_ordinary(impl) &&
                        may_write_into(info, target, impl));
    });
  });
  return found;
}

}  // namespace dtr::overloads
