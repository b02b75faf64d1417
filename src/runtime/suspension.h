// Note [Suspended weights]
// FSDP2 frees a block's gathered weights after its forward pass, and gathers them again for its
// backward pass. A replay cannot gather them, because ranks evict different things and would wait
// for each other. So in between the weights are suspended, and nothing that needs them is replayed:
//
//     h = block(x)   # The program can read h at any time, so h is kept.
//     ...            # What only autograd holds of the block may be evicted, and stays so.
//     h.backward()   # FSDP2 gathers, the weights are resumed, and the block's nodes run.
//
// python/torch_dtr/_fsdp.py suspends only where it knows that the nodes will run in that order.
#pragma once

#include "runtime/running_kernels.h"

namespace dtr::runtime {

// Both take the lock, and may free it for a while.

// The weights are about to be freed. They will come back the same, unless a shard is written.
void suspend(Storages weights, Storages shards);
void resume(Storages weights, bool are_the_same);

}  // namespace dtr::runtime
