#pragma once

#include <ATen/record_function.h>

#include <string>

#ifdef DTR_WITH_NVTX
#include <nvtx3/nvToolsExt.h>
#endif

namespace dtr::device {

// Shows as "dtr::recompute <operator>" in torch.profiler and, through NVTX, in Nsight.
class RecomputeRange {
 public:
  RecomputeRange(std::string_view op, c10::Device device)
      : function_(at::RecordScope::USER_SCOPE), nvtx_(!device.is_cpu() && !device.is_meta()) {
    if (!function_.isActive() && !nvtx_) return;
    const std::string name = "dtr::recompute " + std::string(op);
    if (function_.isActive()) function_.before(name, c10::ArrayRef<const c10::IValue>());
#ifdef DTR_WITH_NVTX
    if (nvtx_) nvtxRangePushA(name.c_str());
#endif
  }

  ~RecomputeRange() {  // NOLINT(modernize-use-equals-default): empty without NVTX
#ifdef DTR_WITH_NVTX
    if (nvtx_) nvtxRangePop();
#endif
  }

 private:
  at::RecordFunction function_;
  bool nvtx_;
};

}  // namespace dtr::device
