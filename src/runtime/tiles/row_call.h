// Runs one call's kernel on a piece of its rows.
#pragma once

#include <span>
#include <vector>

#include "runtime/tiles/row_layout.h"

namespace dtr::runtime {

// Members need no lock, and must be called without it, inside run_unseen.
class RowCall {
 public:
  using Tensors = std::vector<at::Tensor>;

  // REQUIRES: the recipe's call can run by rows, and the recipe outlasts this.
  explicit RowCall(const OperatorRecipe& recipe);

  const OperatorRecipe& recipe() const { return recipe_; }
  const RowLayout& layout() const { return layout_; }
  // Whether it writes its first tensor.
  bool is_in_place() const { return is_in_place_; }

  // The type of its result, if an argument gives one.
  std::optional<c10::ScalarType> named_type() const;

  // `tiles` are laid out as RowLayout::tile_of says. Each result has a row for each of the piece's.
  // For a call that adds up across rows they are its terms, or its two factors.
  Tensors run(RowRange piece, Tensors tiles) const;
  // Turns those results, gathered for all rows, into the call's. A loss with labels needs those,
  // and any weights of its classes.
  Tensors finish(Tensors gathered, const Tensors& whole_arguments) const;

  // The results of run() for a few made-up rows. It throws what the call itself would, unless that
  // depends on the tensors' values.
  Tensors probe() const;
  // As run(), for rows that are not blank. `is_widened` makes a given type float32.
  Tensors call_kernel(Tensors tiles, std::int64_t rows, bool is_widened = false) const;

 private:
  const OperatorRecipe& recipe_;
  RowLayout layout_;
  bool is_in_place_;
};

// Runs `work` on the recipe's device, where no mode, transform, autocast or autograd sees it.
void run_unseen(const OperatorRecipe& recipe, c10::function_ref<void()> work);

}  // namespace dtr::runtime
