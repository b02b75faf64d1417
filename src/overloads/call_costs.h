// What a call costs: as timed, or else by a guess at its work.
#pragma once

#include "overloads/first_run.h"

namespace dtr::overloads {

// Learns from the run, and counts its time. Returns what a replay is expected to take. Needs the
// lock.
engine::Nanos learn_cost(const Call& call, const Circumstances& circumstances, FirstRun& run,
                         Bytes result_bytes);

}  // namespace dtr::overloads
