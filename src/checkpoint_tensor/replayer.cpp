#include "checkpoint_tensor/replayer.h"

#include <c10/util/ScopeExit.h>

#include <utility>

#include "checkpoint_tensor/runtime.h"
#include "checkpoint_tensor/slot.h"
#include "device/profiler_range.h"
#include "device/raw_tensor.h"
#include "device/streams.h"

namespace dtr::checkpoint_tensor {

Bytes Replayer::bytes_in_use() { return runtime_.device().bytes_in_use(); }

bool Replayer::may_evict(const engine::Value& value) {
  const CheckpointStorage* storage = Slot::of(value).storage();
  return storage == nullptr ||
         std::cmp_less_equal(holders<c10::StorageImpl>(*storage), storage->tensors.load());
}

void Replayer::free(engine::Value& value) {
  device::Device& device = runtime_.device();
  Slot::of(value).buffer() = c10::DataPtr(nullptr, device.id());
  device.discount(value.bytes);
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
  limiter.check_thrashing();
  const auto restore_name = c10::make_scope_exit(
      [&, outer = limiter.set_operator(op.name)] { limiter.set_operator(outer); });
  const bool predicts = !device.announces_allocations();
  limiter.reserve(copied + (predicts ? record.needed : 0), copied + (predicts ? record.peak : 0));

  const device::RecomputeRange range(op.name, device.id());
  device::StreamDetour detour(record.stream);
  const auto start = std::chrono::steady_clock::now();
  for (const auto& input : op.inputs) {
    if (input.value->external) device.note_own_use(HeldInputs::buffer(*input.value), false);
  }
  const auto redirect_to_copy = [&](int input) {
    const auto bytes = static_cast<Bytes>(inputs[input].nbytes());
    c10::DataPtr copy;
    runtime_.with_retries(bytes, [&] { copy = device.copy(inputs[input].data(), bytes, 0); });
    inputs[input] = device::borrow_storage(copy.get(), bytes, device.id());
    return copy;
  };
  bool overwrites = false;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const int input = op.outputs[i].overwrites;
    if (input >= 0 && !outputs[i].steals) written[i] = redirect_to_copy(input);
    overwrites = overwrites || input >= 0;
  }
  std::vector<std::pair<c10::Storage, c10::DataPtr>> scratch;  // Each original, with its copy.
  for (const int input : record.scratch_inputs) {
    c10::Storage original = inputs[input];
    scratch.emplace_back(std::move(original), redirect_to_copy(input));
  }

  std::vector<c10::Storage> results;
  if (predicts) runtime_.untracked().skip();
  std::int64_t failures = device.failed_allocations();
  if (overwrites) {
    results = record.run(inputs);
  } else {
    const auto undo = [&] {
      failures = device.failed_allocations();
      for (const auto& [original, copy] : scratch) {
        device::copy_bytes(copy.get(), original.data(), static_cast<Bytes>(original.nbytes()),
                           device.id());
      }
    };
    runtime_.with_retries(
        record.peak, [&] { results = record.run(inputs); }, undo);
  }
  if (predicts) runtime_.measure_kernel();
  if (device.failed_allocations() != failures) {
    runtime_.call_statistics().set_unstable(record.signature);
    TORCH_WARN("torch_dtr: ", device.id(), " ran out of memory while recomputing ", op.name,
               ", which carried on, perhaps with another algorithm and other rounding. Lower the "
               "limit, or set PYTORCH_ALLOC_CONF=expandable_segments:True.");
  }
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
