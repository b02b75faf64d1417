#pragma once

#include "cost/calibration.h"
#include "cost/call_statistics.h"
#include "device/stopwatch.h"

namespace dtr::runtime {

// What one device's calls have been seen to take. The last two serve only an accelerator; see
// Note [Costs on an accelerator].
struct Costs {
  cost::CallStatistics calls;
  cost::Calibration calibration;
  device::PendingTimings pending;
};

}  // namespace dtr::runtime
