#pragma once

#include "runtime/calls/classifier.h"
#include "runtime/calls/open_call.h"
#include "runtime/inputs/writes.h"
#include "runtime/offloading/offloader.h"

namespace dtr::runtime {

// Gives a call its verdict, and makes it safe for its kernel to use and write its arguments.
class Preparer {
 public:
  Preparer(const Classifier& classifier, Gradients& gradients, TrackedStorages& storages,
           InputGuard& guard, Writes& writes, Offloader& offloader)
      : classifier_(classifier), gradients_(gradients), storages_(storages), guard_(guard),
        writes_(writes), offloader_(offloader) {}

  // May recompute, and so free the lock. It can be repeated.
  void prepare(OpenCall& open);

 private:
  void keep_unmanageable_inputs(const Call& call, const Circumstances& at);
  bool prepare_writes(OpenCall& open);

  const Classifier& classifier_;
  Gradients& gradients_;
  TrackedStorages& storages_;
  InputGuard& guard_;
  Writes& writes_;
  Offloader& offloader_;
};

}  // namespace dtr::runtime
