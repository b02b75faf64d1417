#include "overloads/estimates.h"

namespace dtr::overloads {
namespace {

using replay::for_each_tensor;

double count_flops(const OperatorInfo& info, const Arguments& tensors, bool causal,
                   double result_elements) {
  const auto elements = [&](std::size_t i) {
    return static_cast<double>(tensors[i].tensor().numel());
  };
  const auto size = [&](std::size_t i, int dim) {
    return static_cast<double>(tensors[i].tensor().size(dim));
  };
  // A backward operator takes the gradient first, and then the forward operator's arguments.
  const std::size_t first = info.is_backward ? 1 : 0;
  if (tensors.size() < first + 2 || tensors[first + 1].tensor().numel() == 0) return 0;
  switch (info.arithmetic) {
    case OperatorInfo::Arithmetic::kMatrixProduct:
      return 2 * elements(tensors.size() - 2) * size(tensors.size() - 1, -1);
    case OperatorInfo::Arithmetic::kConvolution:
      return 2 * (info.is_backward ? 2 * elements(0) : result_elements) * elements(first + 1) /
             size(first + 1, 0);
    case OperatorInfo::Arithmetic::kAttention:
      // Two matrix products forward and five backward; a causal mask skips half of each.
      return (info.is_backward ? 5 : 2) * (causal ? 1 : 2) * elements(first) * size(first + 1, -2);
    case OperatorInfo::Arithmetic::kLittle:
      break;
  }
  return 0;
}

}  // namespace

cost::Work estimate_work(const OperatorInfo& info, const Arguments& tensors, bool causal,
                         std::span<const c10::IValue> results) {
  cost::Work work;
  double result_elements = 0;
  const auto moves = [&](const at::Tensor& tensor) {
    if (!is_ordinary(*tensor.unsafeGetTensorImpl())) return;
    work.bytes_moved += static_cast<Bytes>(tensor.nbytes());
    work.half_precision = work.half_precision || c10::isReducedFloatingType(tensor.scalar_type());
  };
  for (const Argument& argument : tensors) {
    if (!argument.shape_only) moves(argument.tensor());
  }
  for_each_tensor(results, [&](const at::Tensor& result, Place) {
    if (!is_ordinary(*result.unsafeGetTensorImpl())) return;
    moves(result);
    result_elements += static_cast<double>(result.numel());
  });
  work.flops = count_flops(info, tensors, causal, result_elements);
  return work;
}

}  // namespace dtr::overloads
