#pragma once

#include <ATen/record_function.h>

#include <string_view>

namespace dtr::device {

// Shows as "dtr::recompute <operator>" in torch.profiler and, through NVTX, in Nsight.
class RecomputeRange {
 public:
  RecomputeRange(std::string_view op, c10::Device device);
  ~RecomputeRange();

 private:
  at::RecordFunction function_;
  bool nvtx_;
};

}  // namespace dtr::device
