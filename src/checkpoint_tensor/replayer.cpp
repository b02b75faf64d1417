#include "checkpoint_tensor/replayer.h"

#include <c10/util/ScopeExit.h>

#include <utility>

#include "checkpoint_tensor/convolutions.h"
#include "checkpoint_tensor/runtime.h"
#include "checkpoint_tensor/slot.h"
#include "device/profiler_range.h"
#include "device/raw_tensor.h"
#include "device/streams.h"

namespace dtr::checkpoint_tensor {

// See Note [Convolution engines]. Threads choose alike until one times the engines or lacks memory.
void Replayer::check_same_engine(const Record& record, std::string_view name) const {
  if (record.thread == 0 || record.thread == this_thread_number()) return;
  TORCH_CHECK(
      !record.is_tuned && !runtime_.accelerator()->has_shown_a_failure(),
      "torch_dtr cannot recompute a result of ", name,
      " on another thread than the one that computed it, where cuDNN may choose another "
      "engine, with other rounding. Call backward() on the thread of the forward pass, with no "
      "set_multithreading_enabled block ending in between; or "
      "set torch.backends.cudnn.benchmark = False, or pass replay_nondeterministic=True.");
}

Bytes Replayer::bytes_in_use() { return runtime_.device().bytes_in_use(); }

bool Replayer::may_evict(const engine::Value& value) {
  const CheckpointStorage* storage = Slot::of(value).storage();
  return storage == nullptr ||
         std::cmp_less_equal(holders<c10::StorageImpl>(*storage), storage->tensors.load());
}

void Replayer::free(engine::Value& value) {
  device::Device& device = runtime_.device();
  Slot::of(value).buffer() = c10::DataPtr(nullptr, device.id());
  runtime_.untracked().discount(value.bytes);
}

void Replayer::replay(const engine::Operator& op, std::span<const engine::ReplayOutput> outputs) {
  const auto& record = static_cast<const Record&>(*op.payload);
  device::Device& device = runtime_.device();
  Limiter& limiter = runtime_.limiter();

  // The buffers that the kernel writes in place, by output. Stolen ones come first, so that they
  // are freed whatever fails.
  std::vector<c10::DataPtr> written(outputs.size());
  std::vector<c10::Storage> inputs;
  inputs.reserve(op.inputs.size());
  for (const auto& input : op.inputs) {
    const engine::Value& value = *input.value;
    inputs.push_back(value.external ? c10::Storage()
                                    : device::borrow_storage(Slot::of(value).buffer().get(),
                                                             value.bytes, device.id()));
  }
  Bytes copied = 0;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const int input = op.outputs[i].overwrites;
    if (outputs[i].steals) {
      written[i] = std::move(Slot::of(*op.inputs[input].value).buffer());
    } else if (input >= 0) {
      copied += op.outputs[i].bytes;
    }
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i]) inputs[i] = runtime_.held().view(*op.inputs[i].value, op.name);
  }
  for (const int input : record.scratch_inputs)
    copied += static_cast<Bytes>(inputs[input].nbytes());

  TORCH_CHECK(!device.is_capturing(), "torch_dtr cannot recompute a result of ", op.name,
              " while a graph is being captured; call torch_dtr.pin() on the graph's inputs first");
  check_same_engine(record, op.name);
  limiter.check_thrashing();
  const auto restore_name = c10::make_scope_exit(
      [&, outer = limiter.set_operator(op.name)] { limiter.set_operator(outer); });
  limiter.reserve(copied, copied);

  const device::RecomputeRange range(op.name, device.id());
  device::StreamDetour detour(record.stream);
  const auto start = std::chrono::steady_clock::now();
  for (const auto& input : op.inputs) {
    if (input.value->external) device.note_own_use(HeldInputs::buffer(*input.value), false);
  }
  const auto redirect_to_copy = [&](int input) {
    const auto bytes = static_cast<Bytes>(inputs[input].nbytes());
    c10::DataPtr copy = device.copy(inputs[input].data(), bytes, 0);
    inputs[input] = device::borrow_storage(copy.get(), bytes, device.id());
    return copy;
  };
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const int input = op.outputs[i].overwrites;
    if (input >= 0 && !outputs[i].steals) written[i] = redirect_to_copy(input);
  }
  std::vector<c10::DataPtr> scratch;
  for (const int input : record.scratch_inputs) scratch.push_back(redirect_to_copy(input));

  const std::vector<c10::Storage> results = record.run(inputs);
  detour.rejoin();

  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (record.results[i] == Record::kNone) continue;
    const auto index = static_cast<std::size_t>(record.results[i]);
    c10::StorageImpl* result =
        index < results.size() ? results[index].unsafeGetStorageImpl() : nullptr;
    TORCH_CHECK(result != nullptr && std::cmp_equal(result->nbytes(), op.outputs[i].bytes) &&
                    result->resizable() && holders(*result) == 1,
                "torch_dtr cannot recompute a result of ", op.name,
                ", which returned another kind of tensor than it did the first time; if it is a "
                "custom operator, do not pass it to allow_replay");
    device.notice(*result);
    written[i] = std::move(result->_mutable_data_ptr_no_checks());
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].value == nullptr) continue;
    device.note_own_use(written[i], /*writes=*/true);
    Slot::of(*outputs[i].value).buffer() = std::move(written[i]);
  }
  // An accelerator has only been given the work, so there the cost stands in for the time.
  engine::Nanos time = op.cost;
  if (device.id().is_cpu()) {
    time = std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
    runtime_.call_statistics().add_replay_timing(record.signature, time);
  }
  runtime_.scopes().unreported().recompute_seconds += engine::to_seconds(time);
}

}  // namespace dtr::checkpoint_tensor
