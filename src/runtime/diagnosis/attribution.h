// Notes why tensors are plain, for explanations.
#pragma once

#include "runtime/diagnosis/advisor.h"
#include "runtime/history/new_results.h"

namespace dtr::runtime {

// Where the plain storages came from that have no role. It is of all devices, and keeps none alive.
using Origins = device::StorageMap<Origin>;

class Attribution {
 public:
  Attribution(Origins& origins, Advisor& advisor) : origins_(origins), advisor_(advisor) {}

  // `was_recording` says that the verdict was to record until the kernel ran.
  void note_results(const Call& call, const Circumstances& at, const NewResults& found,
                    Verdict verdict, bool was_recording);
  // The value is leaving the engine.
  void note_turned_plain(CheckpointStorage& storage, const engine::Value& value, Verdict reason);
  // A call that is not recorded has turned the checkpoint tensors that it writes plain.
  void note_writes(const Call& call, Verdict verdict);

 private:
  Origins& origins_;
  Advisor& advisor_;
};

}  // namespace dtr::runtime
