// Runs PyTorch's own kernel for a call, and frees the lock meanwhile. If there is a recording, it
// gets what a replay needs to draw the same random numbers.
#pragma once

#include "runtime/calls/recording.h"
#include "runtime/restore/replayer.h"
#include "runtime/scope/call_costs.h"

namespace dtr::runtime {

FirstRun run_whole(Call& call, const Circumstances& at, Recording* recording,
                   const Settings& settings);
// In the way that the engine has chosen: by tiles, or with its results born evicted.
FirstRun run_by_rows(OpenCall& open, LockedInputs& inputs, Recording* recording,
                     Replayer& replayer);

}  // namespace dtr::runtime
