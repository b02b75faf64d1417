// Walks over history, from a value to those that were computed from it or that it was computed
// from.
#pragma once

#include <vector>

#include "engine/graph.h"

namespace dtr::runtime {

using engine::Bytes;

// How far from a value the walks go that must be quick.
inline constexpr std::size_t kMostOperatorsNearby = 64;

// Keeping values in this order makes each shorten the replays of the rest.
void sort_oldest_first(std::vector<engine::Value*>& values);

// The live values that could not be recomputed without one of `sources`, oldest first, leaving out
// those that depend on them only through another such value.
std::vector<engine::Value*> nearest_live_dependents(std::vector<engine::Value*> sources);

// Appends the same, in any order. False if it gave up, at more than `most` operators.
bool find_dependents(std::vector<engine::Value*> sources, std::size_t most,
                     std::vector<engine::Value*>& found);
// With those that depend on them through live values, oldest first.
std::vector<engine::Value*> all_live_dependents(std::vector<engine::Value*> sources);
// The ids of all operators that descend from the value.
std::vector<std::uint64_t> all_dependent_operators(engine::Value& source);

// Whether recomputing the value takes a buffer that is larger than all other live values together.
// Evicting such a value lowers no peak, and its replay may raise one:
//
//     scratch = torch.empty(10**7)
//     total = torch.mm(x, w, out=scratch).sum(1)   # The backward pass has a scratch of its own.
bool costs_more_memory_than_it_frees(const engine::Value& value, Bytes recomputable_bytes);

}  // namespace dtr::runtime
