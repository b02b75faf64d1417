#include "runtime/restore/replayer.h"

#include <chrono>
#include <ranges>
#include <utility>

#include "device/profiler_range.h"
#include "device/raw_tensor.h"
#include "device/streams.h"
#include "runtime/card/convolutions.h"

namespace dtr::runtime {

using replay::Recipe;

namespace {

auto riding(const engine::TiledRun& run) {
  return run.riders | std::views::filter([](const auto& rider) { return rider.value != nullptr; });
}

}  // namespace

bool Replayer::replay(const engine::Operator& op, std::span<const engine::ReplayOutput> outputs,
                      const engine::TiledRun* tiles) {
  RunningKernel running(kernels_, RunningKernels::Kind::kReplay);
  FlightInputs inputs(device_, held_, offloader_, running);
  // These buffers are taken before anything can fail, as the engine counts them gone by then.
  if (tiles != nullptr && tiles->donor != nullptr) inputs.take_buffer(*tiles->donor);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].steals) inputs.take_buffer(*op.inputs[op.outputs[i].overwrites].value);
  }
  check_may_replay(op);

  device::StreamDetour detour(Recipe::of(op).stream);
  const auto check_inputs = [&] {
    if (running.is_spoiled()) return;
    if (tiles != nullptr) check_streamed_inputs(*tiles);
    checks_.check(op);
  };
  Outputs made;
  try {
    made = tiles != nullptr ? replay_by_tiles(op, *tiles, inputs) : replay_whole(op, inputs);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error&) {
    // The kernel may have failed on indices that were changed, or half written.
    if (inputs.has_viewed_all) check_inputs();
    if (!running.is_spoiled()) throw;
  }
  check_inputs();
  detour.rejoin();
  if (running.is_spoiled()) return false;

  auto buffer = made.results.begin();
  const auto fill = [&](engine::Value* value) {
    c10::DataPtr& result = *buffer++;
    if (value == nullptr || !value->needs_replay()) return;
    device_.note_own_use(result, /*writes=*/true);
    Slot::of(*value).buffer() = std::move(result);
  };
  for (const engine::ReplayOutput& output : outputs) fill(output.value);
  if (tiles != nullptr) {
    for (const auto& rider : riding(*tiles)) fill(rider.value);
  }
  costs_.learn_from_replay(op, made.time, /*is_tiled=*/tiles != nullptr);
  return true;
}

void Replayer::check_may_replay(const engine::Operator& op) {
  TORCH_CHECK(!device_.is_capturing(), "torch_dtr cannot recompute a result of ", op.name,
              " while a graph is being captured; call torch_dtr.pin() on the graph's inputs first");
  check_same_engine(op, device_.id());
  limiter_.check_thrashing(op.name);
}

Replayer::Outputs Replayer::replay_whole(const engine::Operator& op, FlightInputs& inputs) {
  const Recipe& recipe = Recipe::of(op);
  std::vector<c10::Storage> storages;
  storages.reserve(op.inputs.size());
  for (const auto& input : op.inputs)
    storages.push_back(inputs.view(*input.value, recipe, op.name));
  inputs.has_viewed_all = true;

  // The kernel writes an input's own buffer only if that was stolen for it, and else a copy.
  Outputs made{std::vector<c10::DataPtr>(op.outputs.size())};
  std::vector<c10::DataPtr> scratch(recipe.scratch_inputs.size());
  c10::SmallVector<std::pair<c10::Storage*, c10::DataPtr*>, 2> copies;
  for (std::size_t i = 0; i < op.outputs.size(); ++i) {
    const int input = op.outputs[i].overwrites;
    if (input < 0) continue;
    made.results[i] = inputs.release_buffer(op.inputs[input].value);
    if (!inputs.has_taken(op.inputs[input].value))
      copies.emplace_back(&storages[input], &made.results[i]);
  }
  for (std::size_t i = 0; i < scratch.size(); ++i)
    copies.emplace_back(&storages[recipe.scratch_inputs[i]], &scratch[i]);
  Bytes to_copy = 0;
  for (const auto& [storage, copy] : copies) to_copy += static_cast<Bytes>(storage->nbytes());
  limiter_.reserve(to_copy, op.name);

  const auto start = std::chrono::steady_clock::now();
  for (const auto& [storage, copy] : copies) {
    const auto bytes = static_cast<Bytes>(storage->nbytes());
    *copy = device_.copy(storage->data(), bytes, 0);
    *storage = device::borrow_storage(copy->get(), bytes, device_.id());
  }
  std::vector<c10::Storage> results;
  {
    const locking::Unlocked unlocked;
    const device::RecomputeRange range(op.name, device_.id());
    results = recipe.run(storages);
  }
  for (std::size_t i = 0; i < op.outputs.size(); ++i) {
    if (recipe.results[i] == Recipe::kInPlace) continue;
    const auto index = static_cast<std::size_t>(recipe.results[i]);
    c10::StorageImpl* result =
        index < results.size() ? results[index].unsafeGetStorageImpl() : nullptr;
    TORCH_CHECK(result != nullptr && std::cmp_equal(result->nbytes(), op.outputs[i].bytes) &&
                    result->resizable() && checkpoint_tensor::holders(*result) == 1,
                "torch_dtr cannot recompute a result of ", op.name,
                ", which returned another kind of tensor than it did the first time; if it is a "
                "custom operator, do not pass it to allow_replay");
    made.results[i] = take_buffer_of(*result);
  }
  for (c10::Storage& result : results) {
    if (result) checkpoint_tensor::drop_safely(std::move(result));
  }
  made.time = std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  return made;
}

Replayer::Outputs Replayer::replay_by_tiles(const engine::Operator& op, const engine::TiledRun& run,
                                            FlightInputs& inputs) {
  const OperatorRecipe& recipe = row_recipe_of(op);
  const auto [results, time] =
      run_chain(recipe, inputs.view_or_stream(op, run), run, inputs,
                op.rows.narrow_bytes > 0 ? 0 : op.outputs[0].bytes, TileChain::Writes::kToACopy);
  Outputs made{.time = time};
  const auto take = [&](const at::Tensor& tensor, Bytes bytes) {
    c10::StorageImpl& result = *tensor.storage().unsafeGetStorageImpl();
    DTR_REQUIRE(std::cmp_equal(result.nbytes(), bytes));
    made.results.push_back(take_buffer_of(result));
  };
  for (std::size_t i = 0; i < op.outputs.size(); ++i)
    take(results[0][std::max(recipe.results[i], 0)], op.outputs[i].bytes);
  auto of_rider = results.begin();
  for (const auto& rider : riding(run)) take((*++of_rider)[0], rider.producer->outputs[0].bytes);
  return made;
}

Replayer::Timed<std::vector<at::Tensor>> Replayer::run_first_by_tiles(const OperatorRecipe& call,
                                                                      const engine::TiledRun& run,
                                                                      RunningKernel& running,
                                                                      ListInputs list_inputs,
                                                                      Bytes fresh_bytes) {
  // Tiles read the sources' bare buffers, as a replay does, so a hand-over must wait for them.
  RunningKernel reading(kernels_, RunningKernels::Kind::kReplay);
  for (engine::Value* source : run.sources) {
    if (!source->is_external()) reading.add(Slot::of(*source).storage(), /*written=*/false);
  }
  FlightInputs inputs(device_, held_, offloader_, running);
  if (run.donor != nullptr) inputs.take_buffer(*run.donor);
  if (!run.streamed.empty()) limiter_.check_thrashing(call.name());
  auto made =
      run_chain(call, list_inputs(inputs), run, inputs, fresh_bytes, TileChain::Writes::kInPlace);
  if (!running.is_spoiled()) check_streamed_inputs(run);
  costs_.count_tiled_call(call.module);
  return {std::move(made.results[0]), made.time};
}

// Runs the streamed values' producers and then `last`, a tile at a time.
Replayer::Timed<std::vector<RowCall::Tensors>> Replayer::run_chain(
    const OperatorRecipe& last, std::vector<TileChain::Input> last_inputs,
    const engine::TiledRun& run, FlightInputs& inputs, Bytes fresh_bytes,
    TileChain::Writes writes) {
  TileChain chain(device_, run.scratch_bytes);
  for (const engine::TiledRun::Streamed& streamed : run.streamed) {
    const engine::Operator& op = *streamed.producer;
    // What a call writes in place is its first result.
    chain.add_streamed(row_recipe_of(op), inputs.view_or_stream(op, run),
                       std::max(Recipe::of(op).results[streamed.output], 0),
                       op.outputs[streamed.output].bytes);
  }
  chain.add_reader(last, std::move(last_inputs), fresh_bytes);
  for (const auto& rider : riding(run))
    chain.add_reader(row_recipe_of(*rider.producer), inputs.view_or_stream(*rider.producer, run),
                     0);
  inputs.has_viewed_all = true;
  limiter_.reserve((run.donor != nullptr ? 0 : fresh_bytes) + run.narrow_bytes + run.scratch_bytes,
                   last.name());

  std::vector<RowCall::Tensors> results;
  {
    const locking::Unlocked unlocked;
    const device::RecomputeRange range(last.name(), device_.id());
    run_unseen(last,
               [&] { results = chain.run(inputs.release_buffer(run.donor), fresh_bytes, writes); });
  }
  std::size_t call = 0;
  for (const engine::TiledRun::Streamed& streamed : run.streamed)
    costs_.learn_from_replay(*streamed.producer, chain.time_of(call++), /*is_tiled=*/true);
  const engine::Nanos time = chain.time_of(call++);
  for (const auto& rider : riding(run))
    costs_.learn_from_replay(*rider.producer, chain.time_of(call++), /*is_tiled=*/true);
  return {std::move(results), time};
}

c10::DataPtr Replayer::take_buffer_of(c10::StorageImpl& result) {
  device_.notice(result);
  return std::move(result._mutable_data_ptr_no_checks());
}

void Replayer::check_streamed_inputs(const engine::TiledRun& run) {
  for (const engine::TiledRun::Streamed& streamed : run.streamed) checks_.check(*streamed.producer);
  for (const auto& rider : riding(run)) checks_.check(*rider.producer);
}

}  // namespace dtr::runtime
