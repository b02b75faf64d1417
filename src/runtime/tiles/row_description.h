// What running one call by rows would take, worked out from its arguments alone.
#pragma once

#include "runtime/scope/circumstances.h"
#include "runtime/tiles/row_layout.h"

namespace dtr::runtime {

// Tiles gain nothing for smaller tensors.
inline constexpr Bytes kLeastBytesToTile = Bytes{256} << 10;

// The size of the result of a product by the rows of its left factor, or of an elementwise call.
// It is quick, and may be too high for the latter. 0 for any other call.
Bytes estimate_result_bytes(const Call& call);

// The call's result is taken to be unrecorded. Members need the lock.
class RowDescription {
 public:
  // With `is_any_size`, no call is too small. REQUIRES: the operator has a row rule.
  RowDescription(const Call& call, const Circumstances& at, bool is_any_size);

  // Each is empty if the call cannot run so, or is too small to gain.
  engine::RowInfo as_exact() const;
  engine::SplitInfo as_split() const;

 private:
  std::optional<RowLayout> find_layout(std::int64_t block_rows) const;
  engine::RowInfo count_bytes(const RowLayout& layout) const;

  const Call& call_;
  const Circumstances& at_;
  const RowRule& rule_;
  bool is_any_size_;
  c10::ScalarType type_ = c10::ScalarType::Undefined;  // Of the result, if it can run by rows.
  // As in a recipe, where the tensors' places among the arguments are empty.
  c10::SmallVector<TensorArgument, 4> tensors_;
  c10::SmallVector<c10::IValue, 8> options_;
};

}  // namespace dtr::runtime
