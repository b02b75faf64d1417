// Where the rows of one call lie in its arguments.
#pragma once

#include <c10/util/SmallVector.h>

#include <optional>
#include <span>

#include "engine/types.h"
#include "operators/row_rules.h"
#include "replay/operator_recipe.h"

namespace dtr::runtime {

using engine::Bytes;
using operators::RowRule;
using replay::OperatorRecipe;
using replay::TensorArgument;

struct RowRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  std::int64_t size() const { return end - begin; }
};

// Rows are numbered in the order of the result, which is contiguous. They fall into segments,
// within which each argument has one stride from row to row: x[:, :-1] has a segment for each
// sample.
class RowLayout {
 public:
  using Sizes = c10::SmallVector<std::int64_t, 4>;

  // Empty if this call cannot run by rows, or would then give another layout. Without `block_rows`,
  // also if it might give other bits; with them it is split, as in Note [Split calls].
  static std::optional<RowLayout> find(const RowRule& rule, std::span<const TensorArgument> tensors,
                                       std::span<const c10::IValue> arguments, c10::Device device,
                                       int threads, std::int64_t block_rows = 0);

  // Each lies within one segment. Together they cover the rows, and may reach a little beyond.
  c10::SmallVector<RowRange, 2> pieces_for(RowRange rows) const;
  // The argument's layout within one piece. Most have two dimensions.
  TensorArgument tile_of(std::size_t tensor, RowRange piece) const;
  bool has_rows(std::size_t tensor) const { return operands_[tensor].role >= Operand::Role::kRows; }
  // For a call that adds up across rows: the first row of its result that a piece is added to, and
  // whether each of the piece's rows has the next one, or all have that same one.
  std::pair<std::int64_t, bool> target_of(RowRange piece) const;
  bool is_split() const { return block_rows > 0; }
  // Where a slice's gradient has nothing but zeros.
  bool is_blank(RowRange piece) const;

  const RowRule* rule = nullptr;
  Sizes leading;  // The result's sizes, without the last.
  std::int64_t rows = 0;
  std::int64_t width = 0;         // Of the widest rows that it reads or makes.
  std::int64_t result_width = 0;  // For a product or a sum across rows.
  std::int64_t block_rows = 0;
  std::int64_t least_rows = 0;  // Of a piece. Kernels choose other code for fewer.
  RowRange window;              // In each segment, the rows that are not blank.
  // The result's sizes, if the call adds up across rows. Only a split one can.
  std::optional<Sizes> sum_sizes;

 private:
  struct Operand {
    enum class Role : std::uint8_t { kWhole, kMatrixOfBatch, kRows, kColumn };

    TensorArgument whole;
    Role role;
    Sizes strides;  // For each of `leading`, and later for each of `merged_`.
  };

  bool find_shape(std::span<const TensorArgument> tensors, std::span<const c10::IValue> arguments);
  bool add_operand(const TensorArgument& tensor);
  bool add_sliced_gradient(const TensorArgument& gradient, std::span<const c10::IValue> arguments);
  bool add_tensors(std::span<const TensorArgument> tensors, std::span<const c10::IValue> arguments);
  bool add_operands(std::span<const TensorArgument> tensors);
  // These three are in split_layout.cpp.
  bool add_factors(std::span<const TensorArgument> tensors);
  bool add_target_of_sum(const TensorArgument& terms, std::span<const c10::IValue> arguments);
  void add_target(const TensorArgument& like, Sizes strides);
  bool is_summed_across_rows(std::span<const c10::IValue> arguments) const;
  void merge_dimensions();
  bool keeps_the_bits(c10::Device device, std::span<const c10::IValue> arguments);
  bool keeps_its_kernel(const Operand& operand) const;
  bool leaves_no_tail(std::int64_t piece_rows) const;

  c10::SmallVector<Operand, 3> operands_;
  Sizes merged_;     // `leading`, in as few dimensions as the strides allow. The last is a segment.
  int threads_ = 0;  // Unless the operator has no tail to mind.
};

}  // namespace dtr::runtime
