#include "runtime/replayer.h"

#include <utility>

#include "device/profiler_range.h"
#include "device/raw_tensor.h"
#include "device/streams.h"
#include "locking/lock.h"
#include "runtime/convolutions.h"
#include "runtime/runtime.h"
#include "runtime/tiler.h"

namespace dtr::runtime {

using checkpoint_tensor::HeldInputs;
using checkpoint_tensor::holders;
using checkpoint_tensor::Slot;
using replay::Recipe;

// One replay, from begin_replay to end_replay. See Note [Replays in flight].
struct Replayer::Flight {
  const engine::Operator& op;
  std::span<const engine::ReplayOutput> outputs;
  const Recipe& recipe = Recipe::of(op);
  RunningKernel running{RunningKernel::Kind::kReplay};
  std::vector<c10::Storage> inputs;                   // They own nothing.
  std::vector<c10::DataPtr> buffers{outputs.size()};  // By output.
  std::vector<c10::DataPtr> scratch;
  std::vector<c10::Storage> results;
};

Bytes Replayer::bytes_in_use() { return runtime_.device().bytes_in_use(); }

void Replayer::surrender(engine::Value& value) { runtime_.storages().hand_over_in_place(value); }

bool Replayer::may_rerun(const engine::Operator& op) {
  return !runtime_.held().suspended().blocks(op);
}

bool Replayer::may_evict(const engine::Value& value) {
  const CheckpointStorage* storage = Slot::of(value).storage();
  return storage == nullptr ||
         std::cmp_less_equal(holders<c10::StorageImpl>(*storage), storage->tensors.load());
}

void Replayer::free(engine::Value& value) {
  Slot::of(value).buffer() = c10::DataPtr(nullptr, runtime_.device().id());
  runtime_.ledger().on_freed(value.bytes);
  if (value.replays_wait)
    runtime_.limiter().slowdown().blame_replays_for(Slot::of(value).last_wait);
}

void Replayer::on_resident(engine::Value& value) {
  if (Placer* placer = runtime_.placer()) placer->tenants().note(value);
}

bool Replayer::begin_store(engine::Value& value) { return runtime_.offloader().begin_store(value); }
bool Replayer::end_store(engine::Value& value) { return runtime_.offloader().end_store(value); }
void Replayer::begin_fetch(engine::Value& value) {
  runtime_.offloader().begin_fetch(value);
  on_resident(value);
}

bool Replayer::try_to_begin_fetch(engine::Value& value) {
  if (bytes_in_use() > runtime_.engine().limit() - value.bytes - Slot::of(value).padding)
    return false;
  try {
    begin_fetch(value);
    return true;
  } catch (const c10::OutOfMemoryError&) {
    return false;
  }
}

void Replayer::end_fetch(engine::Value& value) { runtime_.offloader().end_fetch(value); }
void Replayer::abandon_fetch(engine::Value& value) { runtime_.offloader().abandon_fetch(value); }
void Replayer::discard_copy(engine::Value& value) { Slot::of(value).copy.reset(); }

bool Replayer::replay(const engine::Operator& op, std::span<const engine::ReplayOutput> outputs) {
  Flight flight{.op = op, .outputs = outputs};
  begin_replay(flight);
  device::StreamDetour detour(flight.recipe.stream);
  const auto start = std::chrono::steady_clock::now();
  copy_written_inputs(flight);
  try {
    const locking::Unlocked unlocked;
    const device::RecomputeRange range(op.name, runtime_.device().id());
    flight.results = flight.recipe.run(flight.inputs);
  } catch (const c10::Error&) {
    if (!flight.running.is_spoiled()) throw;  // Else it may have read half-written indices.
  }
  detour.rejoin();
  if (flight.running.is_spoiled()) return false;
  end_replay(flight);
  account(op, std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count());
  return true;
}

bool Replayer::replay_by_tiles(const engine::Operator& op,
                               std::span<const engine::ReplayOutput> outputs,
                               const engine::TiledRun& run) {
  return Tiler::replay(runtime_, op, outputs, run);
}

// Finds the inputs' bytes, and makes room for the copies of those that the recipe writes.
void Replayer::begin_replay(Flight& flight) {
  const engine::Operator& op = flight.op;
  flight.inputs.resize(op.inputs.size());
  for (std::size_t i = 0; i < op.inputs.size(); ++i) {
    engine::Value& value = *op.inputs[i].value;
    if (value.external) continue;
    if (value.offloadable) runtime_.offloader().pass_to_stream(value, flight.recipe.stream);
    flight.running.add(Slot::of(value).storage(), /*written=*/false);
    flight.inputs[i] =
        device::borrow_storage(Slot::of(value).buffer().get(), value.bytes, runtime_.device().id());
  }
  // Stolen buffers are taken before anything can fail, as the engine counts them gone by then.
  Bytes to_copy = 0;
  for (std::size_t i = 0; i < flight.outputs.size(); ++i) {
    const int input = op.outputs[i].overwrites;
    if (flight.outputs[i].steals) {
      flight.buffers[i] = std::move(Slot::of(*op.inputs[input].value).buffer());
    } else if (input >= 0) {
      to_copy += op.outputs[i].bytes;
    }
  }
  for (std::size_t i = 0; i < op.inputs.size(); ++i) {
    const engine::Value& value = *op.inputs[i].value;
    if (!value.external) continue;
    flight.running.add(HeldInputs::storage_of(value).unsafeGetStorageImpl(), /*written=*/false);
    flight.inputs[i] = runtime_.held().view(value, op.name);
  }
  for (const int input : flight.recipe.scratch_inputs) {
    to_copy += static_cast<Bytes>(flight.inputs[input].nbytes());
  }
  check_may_replay(op);
  runtime_.limiter().reserve(to_copy, op.name);
}

void Replayer::check_may_replay(const engine::Operator& op) {
  TORCH_CHECK(!runtime_.device().is_capturing(), "torch_dtr cannot recompute a result of ", op.name,
              " while a graph is being captured; call torch_dtr.pin() on the graph's inputs first");
  if (runtime_.accelerator() != nullptr) check_same_engine(op, *runtime_.accelerator());
  runtime_.limiter().check_thrashing(op.name);
}

// Runs on the recipe's stream.
void Replayer::copy_written_inputs(Flight& flight) {
  device::Device& device = runtime_.device();
  for (const auto& input : flight.op.inputs) {
    if (input.value->external) device.note_own_use(HeldInputs::buffer(*input.value), false);
  }
  const auto redirect_to_copy = [&](int input) {
    const auto bytes = static_cast<Bytes>(flight.inputs[input].nbytes());
    c10::DataPtr copy = device.copy(flight.inputs[input].data(), bytes, 0);
    flight.inputs[input] = device::borrow_storage(copy.get(), bytes, device.id());
    return copy;
  };
  for (std::size_t i = 0; i < flight.outputs.size(); ++i) {
    const int input = flight.op.outputs[i].overwrites;
    if (input >= 0 && !flight.outputs[i].steals) flight.buffers[i] = redirect_to_copy(input);
  }
  for (const int input : flight.recipe.scratch_inputs) {
    flight.scratch.push_back(redirect_to_copy(input));
  }
}

// Takes the results' buffers, and fills the outputs with them.
void Replayer::end_replay(Flight& flight) {
  device::Device& device = runtime_.device();
  for (std::size_t i = 0; i < flight.outputs.size(); ++i) {
    if (flight.recipe.results[i] == Recipe::kInPlace) continue;
    const auto index = static_cast<std::size_t>(flight.recipe.results[i]);
    c10::StorageImpl* result =
        index < flight.results.size() ? flight.results[index].unsafeGetStorageImpl() : nullptr;
    TORCH_CHECK(result != nullptr && std::cmp_equal(result->nbytes(), flight.op.outputs[i].bytes) &&
                    result->resizable() && holders(*result) == 1,
                "torch_dtr cannot recompute a result of ", flight.op.name,
                ", which returned another kind of tensor than it did the first time; if it is a "
                "custom operator, do not pass it to allow_replay");
    device.notice(*result);
    flight.buffers[i] = std::move(result->_mutable_data_ptr_no_checks());
  }
  for (std::size_t i = 0; i < flight.outputs.size(); ++i) {
    engine::Value* value = flight.outputs[i].value;
    if (value == nullptr || !value->needs_replay()) continue;
    device.note_own_use(flight.buffers[i], /*writes=*/true);
    Slot::of(*value).buffer() = std::move(flight.buffers[i]);
  }
  for (c10::Storage& result : flight.results) {
    if (result) checkpoint_tensor::drop_safely(std::move(result));
  }
}

void Replayer::account(const engine::Operator& op, engine::Nanos host_time) {
  const std::uint64_t signature = Recipe::of(op).signature;
  cost::CallStatistics& statistics = runtime_.costs().calls;
  // An accelerator has only been given the work, so there the learned cost stands in for the time.
  engine::Nanos time = op.cost;
  if (!op.has_run) {  // It was born evicted, and this was its first run.
    if (runtime_.device().id().is_cpu()) statistics.add_timing(signature, host_time);
    time = 0;
  } else if (runtime_.device().id().is_cpu()) {
    time = host_time;
    statistics.add_replay_timing(signature, time);
  } else if (const auto known = statistics.find(signature); known.timings > 0) {
    time = std::min(time, known.cost);
  }
  runtime_.scopes().unreported().recompute_seconds += engine::to_seconds(time);
  runtime_.scopes().for_each_counting([&](Scope& scope) {
    Scope::Replays& replays = scope.replays[Recipe::of(op).module];
    ++replays.count;
    replays.time += time;
  });
  // The lesser, because the process may have been paused during the first run or during this one.
  runtime_.limiter().slowdown().add_replay(op.id, std::min(time, op.cost));
}

}  // namespace dtr::runtime
