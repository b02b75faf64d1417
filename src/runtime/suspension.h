// Note [Suspended weights]
// FSDP2 frees a block's gathered weights after its forward pass, and gathers them again for its
// backward pass. A replay cannot gather them, because ranks evict different things and would wait
// for each other. So in between the weights are suspended, and nothing that needs them is replayed:
//
//     h = block(x)   # The program can read h at any time, so h is kept.
//     ...            # What only autograd holds of the block may be evicted, and stays so.
//     h.backward()   # FSDP2 gathers, the weights are resumed, and the block's nodes run.
//
// As h is kept, no replay reaches from one block into another. Policies know nothing of this: a
// replay that a plan wants too early is passed over, and happens when its result is needed.
// python/torch_dtr/_fsdp.py suspends only where it knows that the nodes will run in that order.
#pragma once

#include <string_view>

#include "runtime/running_kernels.h"

namespace dtr::runtime {

// These take the lock, and may free it for a while.

// The weights have just been gathered from the shards. Only as long as neither is written will
// another gather give the same bytes.
void note_gather(Storages weights, Storages shards);
// The weights are about to be freed. Any that may not come back the same is left as it is.
void suspend(Storages weights, Storages shards);
// Comes before note_gather.
void resume(Storages weights, Storages shards, bool may_be_the_same);
bool does_history_read(Storages weights);
// With neither a limit nor a log, nothing is gained by holding what plain FSDP2 frees. So history
// is let go that would need a copy of these weights, or a block's output that the program dropped.
void keep_to_plain_peak(Storages freed_weights);

// REQUIRES: the lock is held.
void note_writes_since_gathers(Storages written, std::string_view op = {});

}  // namespace dtr::runtime
