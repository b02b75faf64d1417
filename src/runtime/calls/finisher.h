#pragma once

#include "runtime/calls/recording.h"
#include "runtime/card/block_finder.h"
#include "runtime/diagnosis/attribution.h"
#include "runtime/offloading/model_state.h"
#include "runtime/offloading/offloaded_results.h"
#include "runtime/scope/call_costs.h"

namespace dtr::runtime {

// Ends a call whose kernel has run. Its results become checkpoint tensors if it is still to be
// recorded, and else offloadable constants or plain tensors.
class Finisher {
 public:
  // `blocks` is null unless the device is an accelerator.
  Finisher(Ledger& ledger, device::Device& device, Limiter& limiter, Gradients& gradients,
           CallCosts& costs, OffloadedResults& offloaded, ModelState& state,
           Attribution& attribution, BlockFinder* blocks)
      : ledger_(ledger), device_(device), limiter_(limiter), gradients_(gradients), costs_(costs),
        offloaded_(offloaded), state_(state), attribution_(attribution), blocks_(blocks) {}

  // Returns the call's cost.
  engine::Nanos finish(OpenCall& open, LockedInputs& inputs, Recording* recording, FirstRun& run);

 private:
  NewResults find_new_results(const OpenCall& open, std::span<const c10::IValue> results,
                              bool may_track, bool are_born_evicted);
  void describe(const OpenCall& open, const LockedInputs& inputs, const NewResults& found,
                FirstRun& run);
  void note_waiting(const Call& call, const at::Tensor& result);
  void leave_unrecorded(OpenCall& open, NewResults& found, std::span<c10::IValue> results);

  Ledger& ledger_;
  device::Device& device_;
  Limiter& limiter_;
  Gradients& gradients_;
  CallCosts& costs_;
  OffloadedResults& offloaded_;
  ModelState& state_;
  Attribution& attribution_;
  BlockFinder* blocks_;
  // Reused, so that describing a call allocates nothing. It is filled and used under one lock.
  engine::CallInfo info_;
};

}  // namespace dtr::runtime
