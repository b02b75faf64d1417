// A scatter is racy only if two of its indices are equal. Those of a permutation never are:
//
//     order = expert_ids.argsort()
//     y = empty_like(x).index_copy_(0, order, x)   # Each row is written once, so this is recorded.
#pragma once

#include "overloads/call.h"

namespace dtr::overloads {

// Whether the call writes each place at most once, as history shows its indices to be those of a
// sort. Needs the lock.
bool scatters_by_permutation(const Call& call);

}  // namespace dtr::overloads
