// Makes a call's results of what its kernel gives for each piece.
#pragma once

#include <deque>

#include "device/device.h"
#include "runtime/tiles/row_call.h"

namespace dtr::runtime {

// To be used inside run_unseen.
class TileResults {
 public:
  // The first result takes `donated` if that is a buffer of its size.
  TileResults(const RowCall& call, device::Device& device, c10::DataPtr donated,
              Bytes donated_bytes)
      : call_(call), layout_(call.layout()), device_(device), donated_(std::move(donated)),
        donated_bytes_(donated_bytes) {}

  // The pieces come in order. `free_prefix` is how many of the donated bytes no later one reads.
  void add(RowRange piece, const RowCall::Tensors& tiles, Bytes free_prefix);
  // The arguments are as for RowCall::finish.
  RowCall::Tensors finish(const RowCall::Tensors& whole_arguments);

 private:
  void gather(RowRange piece, const RowCall::Tensors& tiles, Bytes free_prefix);
  void write(const at::Tensor& result, RowRange piece, const at::Tensor& tile) const;
  c10::IntArrayRef sum_sizes() const;
  void add_product(RowRange piece, const at::Tensor& left, const at::Tensor& right);
  void add_terms(RowRange piece, at::Tensor terms);
  at::Tensor finish_sum();

  const RowCall& call_;
  const RowLayout& layout_;
  device::Device& device_;
  c10::DataPtr donated_;
  Bytes donated_bytes_;
  RowCall::Tensors gathered_;
  // Tiles for the donated buffer wait until no later tile needs what they overwrite, which is at
  // once unless the rows have shifted.
  std::deque<std::pair<RowRange, at::Tensor>> waiting_;
  at::Tensor sum_;
};

// The call's results with no buffers, for when they are born evicted. It throws as a probe does.
RowCall::Tensors outline_results(const RowCall& call);

}  // namespace dtr::runtime
