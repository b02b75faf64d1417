#include "device/profiler_range.h"

#include <string>

#ifdef DTR_WITH_NVTX
#include <nvtx3/nvToolsExt.h>
#endif

namespace dtr::device {

RecomputeRange::RecomputeRange(std::string_view op, c10::Device device)
    : function_(at::RecordScope::USER_SCOPE), nvtx_(!device.is_cpu() && !device.is_meta()) {
  if (!function_.isActive() && !nvtx_) return;
  const std::string name = "dtr::recompute " + std::string(op);
  if (function_.isActive()) function_.before(name, c10::ArrayRef<const c10::IValue>());
#ifdef DTR_WITH_NVTX
  if (nvtx_) nvtxRangePushA(name.c_str());
#endif
}

RecomputeRange::~RecomputeRange() {  // NOLINT(modernize-use-equals-default): empty without NVTX
#ifdef DTR_WITH_NVTX
  if (nvtx_) nvtxRangePop();
#endif
}

}  // namespace dtr::device
