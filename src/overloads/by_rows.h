// The first run of a call that can run a few rows at a time; see Note [Tiles].
//
// Note [Gradients by rows]
// Gradients are not recorded, but a loss's must be, to be born evicted. A log has to show the same
// calls at any limit, so the rule does not ask for room: a large gradient is recorded if its call
// runs by rows and reads no large plain tensor. That holds from the loss to the first product.
// Whatever is left of them after the backward pass is kept, as an optimizer expects.
#pragma once

#include <optional>

#include "engine/tiled_run.h"
#include "overloads/first_run.h"
#include "runtime/running_kernels.h"

namespace dtr::overloads {

// Empty if the call must run whole, or is too small to gain. Its result is taken to be unrecorded.
// This and all below need the lock.
engine::RowInfo describe_rows(const Call& call, const Circumstances& circumstances);

bool is_gradient_worth_recording(const Call& call, const Circumstances& circumstances,
                                 const engine::RowInfo& rows);
// One more than the most that its inputs have.
int gradient_depth_of(const Call& call);

// Fills in what depends on the verdict, and on Argument::input.
engine::CallByRows prepare_rows(const Call& call, const Circumstances& circumstances,
                                engine::RowInfo rows, bool is_recorded);

// In the place of run_kernel, unless the way is kWhole. It frees the lock.
FirstRun run_by_rows(Call& call, const Circumstances& circumstances,
                     const engine::CallByRows& by_rows, const Values& inputs, Recording* recording,
                     runtime::RunningKernel& running);

}  // namespace dtr::overloads
