#pragma once

#include "checkpoint_tensor/lock.h"
#include "checkpoint_tensor/runtime.h"
#include "device/random.h"
#include "overloads/arguments.h"

namespace dtr::overloads {

// The first run of one operator: makes its inputs resident, runs it as PyTorch would, and records
// it if it can be replayed exactly. call.cpp has the run, recording.cpp what concerns the record,
// updates.cpp what keeps optimizers out of it, and accelerated_call.cpp what only an accelerator
// needs.
class Call {
 public:
  // Runs PyTorch's own kernel on the call's values, and returns its results, which may be replaced.
  using Kernel = c10::function_ref<std::span<c10::IValue>()>;

  Call(const OperatorInfo& info, c10::DispatchKeySet keys, std::span<c10::IValue> values,
       Lifetime lifetime, Kernel kernel);

  void run();

 private:
  using Record = checkpoint_tensor::Record;
  using Runtime = checkpoint_tensor::Runtime;
  using Values = c10::SmallVector<engine::Value*, 4>;
  struct NewResult {
    c10::TensorImpl* impl;
    Place place;
    int index;  // Among the result tensors.
  };

  // Before the kernel.
  std::optional<c10::Device> device_argument() const;
  Runtime* choose_runtime() const;
  void prepare();
  void keep_unmanageable_inputs();
  void prepare_unwatched_writes();
  void prepare_writes();
  void gather_inputs();
  void await_replays(const c10::Stream& stream);
  bool can_record() const;
  bool follows_from_gradients() const;
  void mark_writes_as_from_gradients();
  bool is_state_update() const;
  void begin_record();

  void run_kernel();
  std::uint64_t engine_key() const;
  bool is_bound_to_thread() const;
  bool would_be_replayed_elsewhere() const;

  // After it.
  void finish();
  void abandon();
  void note_graph_writes();
  void pack_low(std::span<const NewResult> unadopted);
  void mark_as_from_gradients(c10::StorageImpl& storage);
  // Returns the bytes of all new results on the device.
  Bytes find_results(c10::SmallVectorImpl<NewResult>& adoptable);
  checkpoint_tensor::ByteRange bytes_read(const Argument& argument) const;
  bool is_worth_recording(std::span<const NewResult> adoptable) const;
  void complete_record(std::span<const NewResult> adoptable, engine::CallInfo& info);
  std::vector<std::pair<engine::Value*, checkpoint_tensor::ByteRange>> hold_plain_inputs();
  void hand_over_written();
  void settle();

  bool overwrites(const Argument& argument) const {
    return argument.written && argument.marked != nullptr;
  }

  const OperatorInfo& info_;
  c10::DispatchKeySet keys_;
  std::span<c10::IValue> values_;  // Until the kernel runs.
  Kernel kernel_;
  std::span<c10::IValue> results_;
  Arguments tensors_;
  Runtime* runtime_ = nullptr;
  checkpoint_tensor::Phase phase_;
  std::uint64_t signature_ = 0;
  device::CallStatistics::Entry known_;
  bool capturing_ = false;
  bool from_gradients_ = false;
  bool recordable_ = false;
  bool causal_ = false;
  bool leaves_device_ = false;
  std::optional<c10::Stream> stream_;
  Values inputs_;         // The checkpointed ones, locked while the kernel runs.
  Values externals_;      // The uncheckpointed ones that the record reads.
  Values new_externals_;  // Those that this call made, and must release.
  std::unique_ptr<Record> record_;
  device::Timer timer_;
  bool fell_back_ = false;  // The kernel carried on after a failed allocation.
};

void run_boxed_call(const OperatorInfo& info, c10::DispatchKeySet keys, torch::jit::Stack& stack);

// For tests: makes every result be recomputed, by evicting all that can be after each operator.
// Calls come in pairs, which may nest.
void set_evict_after_every_call(bool on);

}  // namespace dtr::overloads
