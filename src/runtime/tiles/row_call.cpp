#include "runtime/tiles/row_call.h"

#include <ATen/core/Reduction.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/nll_loss_forward.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>

#include <future>

#include "checkpoint_tensor/kernel_scope.h"
#include "device/raw_tensor.h"
#include "engine/contract.h"
#include "locking/watched_mutex.h"
#include "replay/process_state.h"

namespace dtr::runtime {
namespace {

using Kind = RowRule::Kind;

// Positions of a loss's arguments.
constexpr int kReduction = 3;
constexpr int kIgnoredLabel = 4;

RowLayout layout_of(const OperatorRecipe& recipe) {
  std::optional<RowLayout> layout =
      RowLayout::find(*operators::find_row_rule(recipe.handle()), recipe.tensors, recipe.arguments,
                      recipe.device(), recipe.threads(), recipe.block_rows);
  DTR_REQUIRE(layout.has_value());
  return std::move(*layout);
}

// A library chooses its kernel by strides and alignment too, and those of a tile depend on whether
// it was streamed.
at::Tensor packed(const at::Tensor& tile) {
  const std::uintptr_t alignment = tile.is_cpu() ? 64 : 256;
  const bool is_packed = tile.is_contiguous() && tile.stride(0) == tile.numel() / tile.size(0) &&
                         reinterpret_cast<std::uintptr_t>(tile.const_data_ptr()) % alignment == 0;
  return is_packed ? tile : tile.clone(at::MemoryFormat::Contiguous);
}

// In the kernel's order of roundings. The kernel itself would divide by the size of the tile.
at::Tensor gradient_of_mean_squared_error(const RowCall::Tensors& tiles, std::int64_t terms) {
  const at::Tensor factor =
      at::scalar_tensor(2.0 / static_cast<double>(terms), tiles[1].scalar_type());
  return tiles[1].sub(tiles[2]).mul_(factor.item()).mul_(tiles[0]).contiguous();
}

// The real kernel reduces the rows' losses, so that it adds them in its own order.
std::tuple<at::Tensor, at::Tensor> reduce_losses(const at::Tensor& losses,
                                                 const at::Tensor& ignored,
                                                 std::int64_t reduction) {
  return at::nll_loss_forward(losses.neg().view({-1, 1}), ignored.to(at::kLong), std::nullopt,
                              reduction, /*ignore_index=*/1);
}

}  // namespace

void run_unseen(const OperatorRecipe& recipe, c10::function_ref<void()> work) {
  using checkpoint_tensor::KernelScope;
  auto keys = c10::impl::tls_local_dispatch_key_set();
  keys.included_ = c10::DispatchKeySet(c10::DispatchKey::BackendSelect);
  keys.excluded_ =
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;
  const c10::impl::ForceDispatchKeyGuard guard(keys);
  const auto run = [&] {
    const c10::DeviceGuard device(recipe.device());
    KernelScope(recipe.name(), /*trusted=*/true, /*recorded=*/true)
        .run(work, KernelScope::Shortage::kNone);
  };
  // As for a whole replay, this thread's OpenMP team may have died in a fork.
  if (!replay::is_forked_child() || recipe.threads() == 1) return run();
  locking::block_on([&] {
    std::async(std::launch::async, [&] {
      const c10::impl::ForceDispatchKeyGuard same_keys(keys);
      run();
    }).get();
  });
}

RowCall::RowCall(const OperatorRecipe& recipe)
    : recipe_(recipe), layout_(layout_of(recipe)),
      is_in_place_(recipe.handle().schema().is_mutable()) {}

std::optional<c10::ScalarType> RowCall::named_type() const {
  if (layout_.rule->type == RowRule::kAbsent) return std::nullopt;
  return recipe_.arguments[layout_.rule->type].toOptional<c10::ScalarType>();
}

RowCall::Tensors RowCall::run(RowRange piece, Tensors tiles) const {
  if (layout_.is_blank(piece)) {
    return {at::zeros({piece.size(), layout_.width},
                      at::TensorOptions(recipe_.device()).dtype(recipe_.tensors[0].type))};
  }
  if (!layout_.is_split()) return call_kernel(std::move(tiles), piece.size());
  const at::Tensor written = is_in_place_ ? tiles[0] : at::Tensor();
  for (std::size_t i = 0; i < tiles.size(); ++i) {
    if (layout_.has_rows(i)) tiles[i] = packed(tiles[i]);
  }
  if (layout_.sum_sizes && layout_.rule->reduction == RowRule::kAbsent) return tiles;
  Tensors results = call_kernel(std::move(tiles), piece.size());
  if (is_in_place_) written.copy_(results[0]);
  return results;
}

RowCall::Tensors RowCall::call_kernel(Tensors tiles, std::int64_t rows, bool is_widened) const {
  const RowRule& rule = *layout_.rule;
  torch::jit::Stack stack = replay::copy_values(recipe_.arguments);
  if (rule.kind == Kind::kSliceBackward) {
    const std::int64_t dim = stack[rule.dim].toInt();
    if (dim != -1 && dim != std::ssize(layout_.leading)) return {tiles[0].clone()};
  }
  if (rule.mean_of_loss != RowRule::kAbsent &&
      stack[rule.mean_of_loss].toInt() == at::Reduction::Mean) {
    const std::int64_t terms = layout_.rows * layout_.width;
    if (!layout_.is_split()) return {gradient_of_mean_squared_error(tiles, terms)};
    tiles[0] = tiles[0].div(terms);
    stack[rule.mean_of_loss] = at::Reduction::Sum;
  }
  for (std::size_t i = 0; i < tiles.size(); ++i) {
    replay::put_tensor(stack, recipe_.tensors[i].place,
                       rule.is_batched ? tiles[i].unsqueeze(0) : std::move(tiles[i]));
  }
  if (rule.dim != RowRule::kAbsent) {
    stack[rule.dim] =
        stack[rule.dim].isList() ? c10::IValue(std::vector<std::int64_t>{1}) : c10::IValue(1);
  }
  if (rule.kind == Kind::kZeros || rule.kind == Kind::kSliceBackward) {
    stack[rule.rows_from] = std::vector<std::int64_t>{rows, layout_.width};
  }
  if (rule.kind == Kind::kLoss) stack[kReduction] = at::Reduction::None;
  if (rule.reduction != RowRule::kAbsent) stack[rule.reduction] = at::Reduction::None;
  if (is_widened && rule.type != RowRule::kAbsent) stack[rule.type] = at::kFloat;
  recipe_.run_kernel(stack);

  Tensors results;
  replay::for_each_tensor(stack, [&](const at::Tensor& result, replay::Place) {
    results.push_back((rule.is_batched ? result.squeeze(0) : result).contiguous());
  });
  if (rule.kind == Kind::kLoss) results.resize(1);
  return results;
}

RowCall::Tensors RowCall::finish(Tensors gathered, const Tensors& whole_arguments) const {
  const RowRule& rule = *layout_.rule;
  if (rule.reduction != RowRule::kAbsent) {
    const std::int64_t reduction = recipe_.arguments[rule.reduction].toInt();
    if (reduction == at::Reduction::None) return gathered;
    return {reduction == at::Reduction::Mean ? gathered[0].mean() : gathered[0].sum()};
  }
  if (rule.kind != Kind::kLoss) return gathered;
  const std::int64_t reduction = recipe_.arguments[kReduction].toInt();
  const at::Tensor labels = whole_arguments[0].to(at::kLong);
  const at::Tensor ignored = labels.eq(recipe_.arguments[kIgnoredLabel].toInt());
  if (whole_arguments.size() == 1 || reduction == at::Reduction::None) {
    auto [loss, count] = reduce_losses(gathered[0], ignored, reduction);
    return {std::move(loss), std::move(count)};
  }
  const at::Tensor weights = whole_arguments[1].index_select(0, labels.masked_fill(ignored, 0));
  const auto add_up = [&](const at::Tensor& terms) {
    return terms.masked_fill(ignored, 0).sum(c10::promoteTypes(terms.scalar_type(), at::kFloat));
  };
  const at::Tensor total = add_up(weights);
  at::Tensor loss = add_up(gathered[0]);
  if (reduction == at::Reduction::Mean) loss.div_(total);
  return {loss.to(weights.scalar_type()), total.to(weights.scalar_type())};
}

RowCall::Tensors RowCall::probe() const {
  if (layout_.rule->kind == Kind::kProduct || (layout_.sum_sizes && layout_.rule->adds_up)) {
    const c10::ScalarType type = named_type().value_or(recipe_.tensors[0].type.toScalarType());
    return {at::zeros({1, layout_.result_width}, at::TensorOptions(recipe_.device()).dtype(type))};
  }
  const RowRange piece{layout_.window.begin, layout_.window.begin + layout_.least_rows};
  Tensors sample;
  for (std::size_t i = 0; i < recipe_.tensors.size(); ++i) {
    const TensorArgument tile = layout_.tile_of(i, piece);
    const bool is_unread = layout_.rule->kind == Kind::kZeros;
    const std::int64_t elements = is_unread ? 1 : tile.viewed_bytes().size() / tile.item_bytes();
    const at::Tensor zeros =
        at::zeros({elements}, at::TensorOptions(recipe_.device()).dtype(tile.type));
    sample.push_back(
        is_unread ? zeros
                  : zeros.as_strided(tile.layout.sizes_arrayref(), tile.layout.strides_arrayref()));
  }
  return call_kernel(std::move(sample), piece.size());
}

}  // namespace dtr::runtime
