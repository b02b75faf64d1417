// Runs one call's kernel on a piece of its rows.
#pragma once

#include <span>
#include <vector>

#include "replay/row_layout.h"

namespace dtr::replay {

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

  // `tiles` are laid out as RowLayout::tile_of says. Each result has a row for each of the piece's.
  Tensors run(RowRange piece, Tensors tiles) const;
  // Turns those results, gathered for all rows, into the call's. Only a loss needs `labels`.
  Tensors finish(Tensors gathered, const at::Tensor& labels) const;
  // For a loss, the index of its labels among the recipe's tensors.
  static constexpr std::size_t kLabels = 1;

  // The results of run() for a few made-up rows. It throws what the call itself would, unless that
  // depends on the tensors' values.
  Tensors probe() const;
  // Compares tiles with a whole run on a sample, once for each operator, type and width. Where they
  // differ it warns, and the call must run whole. On an accelerator it then waits for the device.
  bool is_verified() const;

 private:
  Tensors make_sample(RowRange piece, bool is_varied) const;
  Tensors call_kernel(Tensors tiles, std::int64_t rows) const;
  bool compare_on_sample() const;

  const OperatorRecipe& recipe_;
  RowLayout layout_;
  bool is_in_place_;
};

// Runs `work` on the recipe's device, where no mode, transform, autocast or autograd sees it.
void run_unseen(const OperatorRecipe& recipe, c10::function_ref<void()> work);

// Whether a comparison has shown that such a call must run whole. Thread-safe.
bool differs_by_rows(std::string_view name, const RowLayout& layout,
                     std::span<const TensorArgument> tensors, c10::Device device);

}  // namespace dtr::replay
