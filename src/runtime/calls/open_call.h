#pragma once

#include "runtime/history/running_kernels.h"
#include "runtime/scope/circumstances.h"
#include "runtime/scope/verdict.h"

namespace dtr::runtime {

// A call from its entry into the runtime until it leaves, and what has been found out about it.
struct OpenCall {
  Call& call;
  Circumstances at;
  RunningKernel running;
  engine::RowInfo rows;  // Empty if it must run whole.
  engine::SplitInfo split;
  // Once it is anything else, it never goes back to kRecorded.
  Verdict verdict = Verdict::kRecorded;

  bool is_recorded() const { return verdict == Verdict::kRecorded; }
};

}  // namespace dtr::runtime
