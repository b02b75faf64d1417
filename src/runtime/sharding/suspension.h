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
// python/torch_dtr/_adapters/fsdp.py suspends only where it knows that the nodes will run in that
// order.
#pragma once

#include "runtime/inputs/writes.h"

namespace dtr::runtime {

// Suspends and resumes one device's weights. Members may free the lock. After each gather, Writes
// watches the weights and their shards, as another gather gives the same bytes only while neither
// has been written.
class Suspension {
 public:
  Suspension(const engine::Engine& engine, device::Device& device, const Scopes& scopes,
             HeldInputs& held, RunningKernels& kernels, TrackedStorages& storages,
             const Writes& writes)
      : engine_(engine), device_(device), scopes_(scopes), held_(held), kernels_(kernels),
        storages_(storages), writes_(writes) {}

  // The weights are about to be freed. Any that may not come back the same is left as it is.
  void suspend(Storages weights, Storages shards);
  // They have been gathered again, and Writes has not been told of that yet.
  void resume(Storages weights, Storages shards, bool may_be_the_same);
  bool does_history_read(Storages weights) { return !find_weights(weights).empty(); }
  // With neither a limit nor a log, nothing is gained by holding what plain FSDP2 frees. So history
  // is let go that would need a copy of these weights, or a block's output that the program
  // dropped.
  void free_what_fsdp_frees(Storages freed_weights);

 private:
  std::vector<engine::Value*> find_weights(Storages weights);
  bool are_unwritten(Storages storages) const;

  const engine::Engine& engine_;
  device::Device& device_;
  const Scopes& scopes_;
  HeldInputs& held_;
  RunningKernels& kernels_;
  TrackedStorages& storages_;
  const Writes& writes_;
};

}  // namespace dtr::runtime
