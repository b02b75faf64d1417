// Notes why a call's tensors are plain, for explanations and for Note [Small results].
#pragma once

#include "overloads/results.h"

namespace dtr::overloads {

// `was_recording` says that the verdict was to record until the kernel ran.
void attribute_results(const Call& call, runtime::Runtime& runtime, const NewResults& found,
                       runtime::Verdict verdict, bool was_recording);
// For a call that is not recorded, and so has turned the checkpoint tensors that it writes plain.
void attribute_writes(const Call& call, runtime::Verdict verdict);

// For a call of an optimizer's.
bool makes_optimizer_state(const Call& call);

}  // namespace dtr::overloads
