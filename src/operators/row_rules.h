// The operators that can run a few rows at a time. A row is a line along a tensor's last dimension.
// RowLayout says for which calls that keeps the bits, and tests/python/test_row_operators.py
// checks.
#pragma once

#include <cstdint>

namespace c10 {
class OperatorHandle;
}

namespace dtr::operators {

struct RowRule {
  static constexpr int kAbsent = -1;

  enum class Kind : std::uint8_t {
    kElementwise,
    kAlongRows,  // Each row of its results depends on the same row of its inputs.
    kLoss,       // The same, with a label for each row, and then one reduction over a column.
    kLossBackward,
    kZeros,
    kSliceBackward,
    kProduct,  // Of its last two tensors; see Note [Split calls].
  };

  Kind kind = Kind::kElementwise;
  // Positions of arguments.
  int rows_from = 0;      // The tensor, or the sizes, that its rows are those of.
  int dim = kAbsent;      // Must name the last dimension, unless it is a slice's.
  int type = kAbsent;     // The result's, if it is given.
  int columns = kAbsent;  // The tensor whose rows are as wide as the result's, if that is another.
  int buffer = kAbsent;   // A tensor that is empty on devices that have no use for it.
  // An elementwise loss takes the mean or the sum of its terms, as this says.
  int reduction = kAbsent;
  // Its gradient is divided by the number of terms, if this says that the loss was a mean.
  int mean_of_loss = kAbsent;

  bool reduces = false;  // Its results have one number for each row.
  bool adds_up = false;  // It is a sum or a mean, along each row or across them.
  bool is_mean = false;
  bool is_batched = false;
  bool is_predicate = false;      // Its result is true or false.
  bool is_squared_error = false;  // The gradient of that, which we can compute for a mean too.
  // On the CPU it rounds otherwise in the few elements that are left over from its vectors.
  bool has_scalar_tail = false;
  // It has another kernel for contiguous tensors, which a tile of any other may be.
  bool needs_contiguous = false;
  bool may_copy_strides = false;  // Its kernel may make the result with empty_like.
  // It can fail on the values of its arguments. In a backward pass they have been checked already.
  bool checks_values = false;
  int temporaries = 0;  // How many tensors of its input's size it makes beside its first result.
  int half_to_float = kAbsent;  // The position of a flag that makes its result float32.
  // On an accelerator it adds with atomics, in any order, unless this index has one column.
  int racy_index = kAbsent;
};

// Null for any other operator. Each that PyTorch tags as pointwise has one.
const RowRule* find_row_rule(const c10::OperatorHandle& op);

}  // namespace dtr::operators
