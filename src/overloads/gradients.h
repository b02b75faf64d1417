// Note [What follows from gradients]
// Gradients stay plain tensors, which is what optimizers and DDP expect. An optimizer's state lives
// for all steps, and as a checkpoint tensor would keep each step's gradients alive. torch.optim
// tells us when it runs, but optimizers are also written by hand, in place or not:
//
//     loss.backward()
//     momentum = 0.9 * momentum + p.grad   # Reads a gradient, so it is not recorded.
//     p.data = p.data - lr * momentum      # Nor is this, as momentum follows from one.
//
// So we mark the storages that a backward pass makes. Until autograd's graph grows again, nothing
// that reads a marked storage is recorded, and what it makes is marked too.
#pragma once

#include "overloads/call.h"

namespace dtr::overloads {

bool follows_from_gradients(const Call& call, const Circumstances& circumstances);
// For a call that does.
void mark_as_from_gradients(c10::StorageImpl& result, const Circumstances& circumstances);
void mark_writes_as_from_gradients(const Call& call, const Circumstances& circumstances);

// The weight that the call reads as part of a forward pass that may build a graph, or null.
const c10::StorageImpl* weight_of_layer(const Call& call);

// Whether the call is an optimizer's, though it may read no gradient.
bool is_update(const Call& call, const Circumstances& circumstances);

}  // namespace dtr::overloads
