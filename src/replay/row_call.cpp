#include "replay/row_call.h"

#include <ATen/core/Reduction.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/nll_loss_forward.h>
#include <ATen/ops/zeros.h>
#include <c10/util/hash.h>

#include <future>
#include <mutex>
#include <unordered_map>

#include "checkpoint_tensor/kernel_scope.h"
#include "device/raw_tensor.h"
#include "engine/contract.h"
#include "locking/watched_mutex.h"
#include "replay/process_state.h"

namespace dtr::replay {
namespace {

using Kind = RowRule::Kind;

// Positions of a loss's arguments.
constexpr int kReduction = 3;
constexpr int kIgnoredLabel = 4;

struct Verdicts {
  std::mutex mutex;
  std::unordered_map<std::size_t, bool> same;
};

Verdicts& verdicts() {
  static auto* const state = new Verdicts;
  return *state;
}

std::size_t key_of(std::string_view name, const RowLayout& layout,
                   std::span<const TensorArgument> tensors, c10::Device device) {
  std::size_t key = c10::get_hash(std::hash<std::string_view>()(name), layout.width,
                                  std::hash<c10::Device>()(device));
  for (const TensorArgument& tensor : tensors)
    key = c10::hash_combine(key, static_cast<std::size_t>(tensor.type.toScalarType()));
  return key;
}

std::optional<bool> find_verdict(std::size_t key) {
  const std::scoped_lock lock(verdicts().mutex);
  const auto found = verdicts().same.find(key);
  return found == verdicts().same.end() ? std::nullopt : std::optional(found->second);
}

RowLayout layout_of(const OperatorRecipe& recipe) {
  std::optional<RowLayout> layout =
      RowLayout::find(*find_row_rule(recipe.name()), recipe.tensors, recipe.arguments,
                      recipe.device(), recipe.threads());
  DTR_REQUIRE(layout.has_value());
  return std::move(*layout);
}

bool have_same_bits(const at::Tensor& a, const at::Tensor& b) {
  const auto bytes = [](const at::Tensor& tensor) {
    return tensor.contiguous().view(-1).view(at::kByte);
  };
  return bytes(a).equal(bytes(b));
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
  if (!is_forked_child() || recipe.threads() == 1) return run();
  locking::block_on([&] {
    std::async(std::launch::async, [&] {
      const c10::impl::ForceDispatchKeyGuard same_keys(keys);
      run();
    }).get();
  });
}

bool differs_by_rows(std::string_view name, const RowLayout& layout,
                     std::span<const TensorArgument> tensors, c10::Device device) {
  return find_verdict(key_of(name, layout, tensors, device)) == false;
}

RowCall::RowCall(const OperatorRecipe& recipe)
    : recipe_(recipe),
      layout_(layout_of(recipe)),
      is_in_place_(recipe.handle().schema().is_mutable()) {}

RowCall::Tensors RowCall::run(RowRange piece, Tensors tiles) const {
  if (layout_.is_blank(piece)) {
    return {at::zeros({piece.size(), layout_.width},
                      at::TensorOptions(recipe_.device()).dtype(recipe_.tensors[0].type))};
  }
  return call_kernel(std::move(tiles), piece.size());
}

RowCall::Tensors RowCall::call_kernel(Tensors tiles, std::int64_t rows) const {
  const RowRule& rule = *layout_.rule;
  torch::jit::Stack stack = copy_values(recipe_.arguments);
  if (rule.kind == Kind::kSliceBackward) {
    const std::int64_t dim = stack[rule.dim].toInt();
    if (dim != -1 && dim != std::ssize(layout_.leading)) return {tiles[0].clone()};
  }
  for (std::size_t i = 0; i < tiles.size(); ++i)
    put_tensor(stack, recipe_.tensors[i].place, std::move(tiles[i]));
  if (rule.dim != RowRule::kAbsent) {
    stack[rule.dim] =
        stack[rule.dim].isList() ? c10::IValue(std::vector<std::int64_t>{1}) : c10::IValue(1);
  }
  if (rule.kind == Kind::kZeros || rule.kind == Kind::kSliceBackward) {
    stack[rule.rows_from] = std::vector<std::int64_t>{rows, layout_.width};
  }
  if (rule.kind == Kind::kLoss) stack[kReduction] = at::Reduction::None;
  recipe_.run_kernel(stack);

  Tensors results;
  for_each_tensor(stack,
                  [&](const at::Tensor& result, Place) { results.push_back(result.contiguous()); });
  if (rule.kind == Kind::kLoss) results.resize(1);
  return results;
}

// The real kernel reduces the rows' losses, so that it adds them in its own order.
RowCall::Tensors RowCall::finish(Tensors gathered, const at::Tensor& labels) const {
  if (layout_.rule->kind != Kind::kLoss) return gathered;
  const at::Tensor ignored =
      labels.to(at::kLong).eq(recipe_.arguments[kIgnoredLabel].toInt()).to(at::kLong);
  auto [loss, count] =
      at::nll_loss_forward(gathered[0].neg().view({-1, 1}), ignored, std::nullopt,
                           recipe_.arguments[kReduction].toInt(), /*ignore_index=*/1);
  return {std::move(loss), std::move(count)};
}

// Indices and labels are 0, which is always valid. Other numbers are positive, to suit a logarithm.
RowCall::Tensors RowCall::make_sample(RowRange piece, bool is_varied) const {
  Tensors sample;
  for (std::size_t i = 0; i < recipe_.tensors.size(); ++i) {
    const TensorArgument tile = layout_.tile_of(i, piece);
    const c10::ScalarType type = tile.type.toScalarType();
    const auto options = at::TensorOptions(recipe_.device());
    const std::int64_t elements =
        tile.input == TensorArgument::kShapeOnly && layout_.rule->kind == Kind::kZeros
            ? 1
            : tile.viewed_bytes().size() / tile.item_bytes();
    at::Tensor numbers = is_varied && c10::isFloatingType(type)
                             ? at::arange(elements, options.dtype(at::kFloat))
                                   .add_(static_cast<double>(i) / 3)
                                   .sin_()
                                   .add_(1.1)
                                   .to(type)
                             : at::zeros({elements}, options.dtype(type));
    const bool is_unread = elements == 1 && layout_.rule->kind == Kind::kZeros;
    sample.push_back(is_unread ? numbers
                               : numbers.as_strided(tile.layout.sizes_arrayref(),
                                                    tile.layout.strides_arrayref()));
  }
  return sample;
}

RowCall::Tensors RowCall::probe() const {
  const RowRange piece{layout_.window.begin, layout_.window.begin + layout_.least_rows};
  return call_kernel(make_sample(piece, /*is_varied=*/false), piece.size());
}

bool RowCall::compare_on_sample() const {
  const std::int64_t step = layout_.least_rows;
  const RowRange rows{layout_.window.begin, layout_.window.begin + 3 * step};
  const Tensors sample = make_sample(rows, /*is_varied=*/true);
  const auto run_part = [&](std::int64_t first, std::int64_t count) {
    Tensors tiles = sample;
    for (std::size_t i = 0; i < tiles.size(); ++i) {
      if (layout_.has_rows(i)) tiles[i] = tiles[i].narrow(0, first, count);
    }
    if (is_in_place_) tiles[0] = tiles[0].clone();
    return call_kernel(std::move(tiles), count);
  };
  // What the CPU's threads leave over is ruled out by the layout, and would be no fault here.
  const std::int64_t count = layout_.pieces_for(rows).front().size();
  const Tensors whole = run_part(0, count);
  for (std::int64_t first = 0; first < count;) {
    const std::int64_t part_rows =
        layout_.pieces_for({rows.begin + first, rows.begin + first + 1}).front().size();
    const Tensors part = run_part(first, std::min(part_rows, count - first));
    for (std::size_t i = 0; i < whole.size(); ++i) {
      if (!have_same_bits(whole[i].narrow(0, first, part[i].size(0)), part[i])) return false;
    }
    first += part_rows;
  }
  return true;
}

bool RowCall::is_verified() const {
  if (recipe_.device().is_meta()) return true;
  const std::size_t key = key_of(recipe_.name(), layout_, recipe_.tensors, recipe_.device());
  if (const auto known = find_verdict(key)) return *known;
  const bool same = compare_on_sample();
  if (!same) {
    TORCH_WARN("torch_dtr: ", recipe_.name(), " gives other bits on ", recipe_.device(),
               " when it runs by rows of ", layout_.width,
               " elements. It will run whole, which takes more memory.");
  }
  const std::scoped_lock lock(verdicts().mutex);
  return verdicts().same[key] = same;
}

}  // namespace dtr::replay
