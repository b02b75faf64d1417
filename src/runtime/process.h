#pragma once

#include "runtime/diagnosis/attribution.h"
#include "runtime/history/roles.h"
#include "runtime/inputs/writes.h"
#include "runtime/offloading/allowed_tensors.h"

namespace dtr::runtime {

// The parts that the runtimes of all devices share. It is never destroyed.
struct Process {
  static Process& get(const locking::LockProof& /*lock*/) {
    static auto* const process = new Process;
    return *process;
  }

  RunningKernels kernels;
  checkpoint_tensor::Exposures exposures;
  Roles roles;
  Origins origins;
  AllowedTensors allowed;
  Writes writes{kernels};
};

}  // namespace dtr::runtime
