// Makes results offloadable that cannot be recomputed; see Note [Offloadable constants]. All of it
// needs the lock.
#pragma once

#include "overloads/call.h"
#include "overloads/results.h"
#include "runtime/verdict.h"

namespace dtr::overloads {

// Comes before a call, for the results of earlier ones that it reads.
void adopt_awaited_arguments(const Call& call, runtime::Runtime& runtime);
// For a call that goes on using its arguments after it has returned.
void note_taken_arguments(const Call& call);

bool offloads_results(const Call& call, const Circumstances& circumstances,
                      runtime::Verdict verdict);
// If so, this comes after the call has ended in the engine. It may free the lock.
void make_results_offloadable(const Call& call, const Circumstances& circumstances,
                              const NewResults& found, std::span<c10::IValue> results);

}  // namespace dtr::overloads
