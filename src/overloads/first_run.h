#pragma once

#include "overloads/recording.h"

namespace dtr::overloads {

struct FirstRun {
  std::span<c10::IValue> results;
  device::Timer timer;     // Still running.
  device::Laps laps;       // On an accelerator instead, if the kernel was timed.
  bool fell_back = false;  // The kernel carried on after a failed allocation.
};

// Runs PyTorch's own kernel, and frees the lock meanwhile. If there is a recording, it gets what a
// replay needs to draw the same random numbers.
FirstRun run_kernel(Call& call, const Circumstances& circumstances, Recording* recording);

}  // namespace dtr::overloads
