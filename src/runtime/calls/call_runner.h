// The first run of one operator. This is the place to start reading.
#pragma once

#include "runtime/calls/classifier.h"
#include "runtime/calls/finisher.h"
#include "runtime/restore/replayer.h"

namespace dtr::runtime {

class CallRunner {
 public:
  CallRunner(const Recording::Parts& parts, RunningKernels& kernels, const RowPlanner& rows,
             const Classifier& classifier, InputGuard& guard, Writes& writes, Offloader& offloader,
             Replayer& replayer, Finisher& finisher)
      : parts_(parts), kernels_(kernels), rows_(rows), classifier_(classifier), guard_(guard),
        writes_(writes), offloader_(offloader), replayer_(replayer), finisher_(finisher) {}

  // Runs the call as PyTorch would, and records it if it can be replayed exactly. Returns its cost.
  engine::Nanos run(OpenCall& open);

 private:
  void examine(OpenCall& open);
  Bytes find_min_bytes(const OpenCall& open) const;
  std::optional<engine::Nanos> try_to_run(OpenCall& open);
  void prepare(OpenCall& open);
  void keep_unmanageable_inputs(const Call& call, const Circumstances& at);
  bool prepare_writes(OpenCall& open);

  const Recording::Parts& parts_;
  RunningKernels& kernels_;
  const RowPlanner& rows_;
  const Classifier& classifier_;
  InputGuard& guard_;
  Writes& writes_;
  Offloader& offloader_;
  Replayer& replayer_;
  Finisher& finisher_;
};

}  // namespace dtr::runtime
