#include "runtime/tiles/tile_results.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include "device/raw_tensor.h"
#include "engine/contract.h"

namespace dtr::runtime {
namespace {

Bytes row_bytes_of(const at::Tensor& tile) {
  return static_cast<Bytes>(tile.nbytes()) / tile.size(0);
}

at::Tensor lay_out(c10::IntArrayRef sizes, const at::Tensor& like, c10::DataPtr buffer) {
  c10::Storage storage(c10::Storage::use_byte_size_t(),
                       c10::multiply_integers(sizes) * static_cast<Bytes>(like.itemsize()),
                       std::move(buffer), c10::GetAllocator(like.device().type()),
                       /*resizable=*/true);
  auto whole = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::computeDispatchKey(like.scalar_type(), c10::kStrided, like.device()),
      like.dtype());
  whole.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return whole;
}

RowLayout::Sizes sizes_of_all(const at::Tensor& tile, const RowLayout& layout) {
  RowLayout::Sizes sizes = layout.leading;
  if (tile.dim() == 2) sizes.push_back(tile.size(1));
  return sizes;
}

c10::ScalarType type_for_sums(const at::Tensor& terms) {
  return c10::promoteTypes(terms.scalar_type(), at::kFloat);
}

}  // namespace

RowCall::Tensors outline_results(const RowCall& call) {
  RowCall::Tensors results = call.probe();
  for (at::Tensor& result : results) {
    if (result.numel() == 0) continue;
    result = lay_out(call.layout().sum_sizes.value_or(sizes_of_all(result, call.layout())), result,
                     c10::DataPtr(nullptr, result.device()));
  }
  return results;
}

void TileResults::add(RowRange piece, const RowCall::Tensors& tiles, Bytes free_prefix) {
  if (!layout_.sum_sizes) return gather(piece, tiles, free_prefix);
  if (layout_.rule->kind == RowRule::Kind::kProduct) return add_product(piece, tiles[0], tiles[1]);
  add_terms(piece, tiles[0]);
}

RowCall::Tensors TileResults::finish(const RowCall::Tensors& whole_arguments) {
  if (layout_.sum_sizes) return {finish_sum()};
  return call_.finish(std::move(gathered_), whole_arguments);
}

void TileResults::gather(RowRange piece, const RowCall::Tensors& tiles, Bytes free_prefix) {
  for (std::size_t i = gathered_.size(); i < tiles.size(); ++i) {
    if (tiles[i].numel() == 0) {  // Such as a buffer that only the CPU fills.
      gathered_.push_back(tiles[i]);
      continue;
    }
    const Bytes bytes = layout_.rows * row_bytes_of(tiles[i]);
    const bool is_donated = i == 0 && donated_.get_context() != nullptr && bytes == donated_bytes_;
    gathered_.push_back(lay_out(sizes_of_all(tiles[i], layout_), tiles[i],
                                is_donated ? std::move(donated_) : device_.make_buffer(bytes)));
  }
  waiting_.emplace_back(piece, tiles[0]);
  for (std::size_t i = 1; i < tiles.size(); ++i) write(gathered_[i], piece, tiles[i]);
  for (; !waiting_.empty(); waiting_.pop_front()) {
    const auto& [rows, tile] = waiting_.front();
    if (rows.end * row_bytes_of(tile) > free_prefix) break;
    write(gathered_[0], rows, tile);
  }
}

void TileResults::write(const at::Tensor& result, RowRange piece, const at::Tensor& tile) const {
  if (device_.id().is_meta() || tile.numel() == 0) return;
  char* const target = static_cast<char*>(const_cast<void*>(result.const_data_ptr()));
  device::copy_bytes(target + piece.begin * row_bytes_of(tile), device_.id(), tile.const_data_ptr(),
                     device_.id(), static_cast<Bytes>(tile.nbytes()));
}

c10::IntArrayRef TileResults::sum_sizes() const {
  DTR_REQUIRE(layout_.sum_sizes.has_value());
  return *layout_.sum_sizes;
}

// No block's product is rounded to 16 bits. Only CUDA multiplies such numbers into float32.
void TileResults::add_product(RowRange piece, const at::Tensor& left, const at::Tensor& right) {
  const c10::ScalarType type = type_for_sums(left);
  if (!sum_.defined()) sum_ = at::zeros(sum_sizes(), left.options().dtype(type));
  at::Tensor target = sum_.dim() == 2 ? sum_ : sum_.select(0, layout_.target_of(piece).first);
  call_.recipe().run_in_its_state([&] {
    if (left.is_cuda() && left.scalar_type() != type) {
      at::addmm_out(target, target, left.t(), right, type);
    } else {
      target.addmm_(left.to(type).t(), right.to(type));
    }
  });
}

// A single row of totals costs nothing in float64, where adding up the blocks' sums adds no error.
void TileResults::add_terms(RowRange piece, at::Tensor terms) {
  const c10::ScalarType type =
      c10::promoteTypes(type_for_sums(terms), call_.named_type().value_or(at::kFloat));
  const std::int64_t rows = c10::multiply_integers(sum_sizes()) / layout_.result_width;
  if (!sum_.defined()) {
    sum_ = at::zeros({rows, layout_.result_width},
                     terms.options().dtype(rows == 1 ? at::kDouble : type));
  }
  const auto [first, has_a_row_for_each] = layout_.target_of(piece);
  call_.recipe().run_in_its_state([&, first = first, is_apart = has_a_row_for_each] {
    const bool is_column = layout_.result_width == 1;
    if (is_column) terms = terms.sum({1}, /*keepdim=*/true, type);
    if (!is_apart) terms = terms.sum({0}, /*keepdim=*/true, is_column ? sum_.scalar_type() : type);
    sum_.narrow(0, first, terms.size(0)).add_(terms);
  });
}

at::Tensor TileResults::finish_sum() {
  const RowRule& rule = *layout_.rule;
  const bool is_mean =
      rule.reduction == RowRule::kAbsent
          ? rule.is_mean
          : call_.recipe().arguments[rule.reduction].toInt() == at::Reduction::Mean;
  if (is_mean) sum_.div_(layout_.rows * layout_.width / sum_.numel());
  at::Tensor result = std::exchange(sum_, {}).to(call_.probe()[0].scalar_type());
  result.unsafeGetTensorImpl()->set_sizes_contiguous(sum_sizes());
  return result;
}

}  // namespace dtr::runtime
