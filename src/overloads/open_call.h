#pragma once

#include "engine/tiled_run.h"
#include "overloads/classify.h"
#include "overloads/first_run.h"
#include "runtime/running_kernels.h"

namespace dtr::overloads {

// A call from its entry into the runtime until it leaves. However it ends, the destructor unlocks
// its inputs, and turns plain what the kernel wrote without being recorded. All of it needs the
// lock.
class OpenCall {
 public:
  OpenCall(Call& call, const Circumstances& circumstances)
      : call_(call), circumstances_(circumstances), runtime_(circumstances.runtime) {}
  OpenCall(const OpenCall&) = delete;
  OpenCall& operator=(const OpenCall&) = delete;
  ~OpenCall();

  // Makes the call ready for its kernel. It may recompute, and so free the lock for a while.
  void prepare();
  // Frees the lock meanwhile.
  FirstRun run();
  void finish(FirstRun& run);

 private:
  enum class Stage : std::uint8_t { kNew, kEntered, kInputsLocked, kKernelMayRun, kEnded };

  void enter();
  void keep_unmanageable_inputs();
  void prepare_unwatched_writes();
  void classify_and_prepare_writes();
  void lock_inputs();
  bool are_inputs_current();
  void unlock_inputs();
  void begin_overwriting();
  void end_tiles(bool has_run);
  void complete(Recording& recording, const NewResults& found, FirstRun& run,
                engine::CallInfo& info);

  void pack_low(const NewResults& unadopted);
  void hand_over_written();

  Call& call_;
  const Circumstances& circumstances_;
  runtime::Runtime& runtime_;
  runtime::RunningKernel running_{runtime::RunningKernel::Kind::kFirstRun};
  Stage stage_ = Stage::kNew;
  bool from_gradients_ = false;
  Verdict verdict_ = Verdict::kRecorded;
  Values inputs_;  // The checkpointed ones.
  engine::RowInfo rows_;
  std::optional<engine::CallByRows> by_rows_;  // While the inputs are locked, if it has rows.
  engine::Way way_ = engine::Way::kWhole;
  std::optional<Recording> recording_;
};

}  // namespace dtr::overloads
