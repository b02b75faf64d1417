#include "runtime/tiler.h"

#include <algorithm>

#include "device/profiler_range.h"
#include "device/raw_tensor.h"
#include "device/streams.h"
#include "runtime/runtime.h"

namespace dtr::runtime {
namespace {

using checkpoint_tensor::HeldInputs;
using checkpoint_tensor::Slot;
using replay::TileChain;

// No other kind of recipe runs by rows.
const replay::OperatorRecipe& recipe_of(const engine::Operator& op) {
  return static_cast<const replay::OperatorRecipe&>(replay::Recipe::of(op));
}

std::vector<TileChain::Input> inputs_of(const engine::Operator& op, Tiler& tiler) {
  std::vector<TileChain::Input> inputs;
  for (const engine::Operator::Input& input : op.inputs)
    inputs.push_back(tiler.input_for(*input.value, op.name));
  return inputs;
}

}  // namespace

Tiler::Tiler(Runtime& runtime, const engine::TiledRun& run, RunningKernel& running)
    : runtime_(runtime), run_(run), running_(running), chain_(runtime.device(), run.scratch_bytes) {
  if (run.donor != nullptr) donated_ = std::move(Slot::of(*run.donor).buffer());
}

TileChain::Input Tiler::input_for(const engine::Value& value, std::string_view reader) {
  const auto streamed =
      std::ranges::find(run_.streamed, &value, &engine::TiledRun::Streamed::value);
  if (streamed != run_.streamed.end())
    return {.call = static_cast<int>(streamed - run_.streamed.begin())};
  if (value.external) {
    running_.add(HeldInputs::storage_of(value).unsafeGetStorageImpl(), /*written=*/false);
    runtime_.device().note_own_use(HeldInputs::buffer(value), /*writes=*/false);
    return {runtime_.held().view(value, reader)};
  }
  running_.add(Slot::of(value).storage(), /*written=*/false);
  const void* data = &value == run_.donor ? donated_.get() : Slot::of(value).buffer().get();
  return {device::borrow_storage(data, value.bytes, runtime_.device().id())};
}

std::vector<at::Tensor> Tiler::run(const replay::OperatorRecipe& last,
                                   std::vector<TileChain::Input> inputs, Bytes fresh_bytes,
                                   TileChain::Writes writes) {
  TORCH_CHECK(!runtime_.device().is_capturing(), "torch_dtr cannot recompute a result of ",
              last.name(),
              " while a graph is being captured; call torch_dtr.pin() on the graph's inputs first");
  for (engine::Value* source : run_.sources) {
    if (source->offloadable) runtime_.offloader().pass_to_stream(*source, last.stream);
  }
  for (const auto& [value, producer] : run_.streamed) {
    chain_.add(recipe_of(*producer), inputs_of(*producer, *this), producer->outputs[0].bytes);
  }
  chain_.add(last, std::move(inputs), fresh_bytes);
  if (!run_.streamed.empty()) runtime_.limiter().check_thrashing(last.name());
  runtime_.limiter().reserve((run_.donor != nullptr ? 0 : fresh_bytes) + run_.scratch_bytes,
                             last.name());

  std::vector<at::Tensor> results;
  {
    const locking::Unlocked unlocked;
    const device::RecomputeRange range(last.name(), runtime_.device().id());
    replay::run_unseen(last, [&] { results = chain_.run(std::move(donated_), writes); });
  }
  for (int call = 0; call < std::ssize(run_.streamed); ++call)
    account(*run_.streamed[call].producer, chain_.time_of(call));
  runtime_.scopes().for_each_counting([&](Scope& scope) {
    ++scope.replays[last.module].tiled;
    for (const auto& streamed : run_.streamed)
      ++scope.replays[recipe_of(*streamed.producer).module].tiled;
  });
  return results;
}

bool Tiler::replay(Runtime& runtime, const engine::Operator& op,
                   std::span<const engine::ReplayOutput> outputs, const engine::TiledRun& run) {
  RunningKernel running(RunningKernel::Kind::kReplay);
  Tiler tiler(runtime, run, running);
  const replay::OperatorRecipe& recipe = recipe_of(op);
  device::StreamDetour detour(recipe.stream);
  std::vector<at::Tensor> results;
  try {
    results =
        tiler.run(recipe, inputs_of(op, tiler), op.outputs[0].bytes, TileChain::Writes::kToACopy);
  } catch (const c10::Error&) {
    if (!running.is_spoiled()) throw;
  }
  detour.rejoin();
  if (running.is_spoiled()) return false;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    engine::Value* value = outputs[i].value;
    if (value == nullptr || !value->needs_replay()) continue;
    c10::StorageImpl& result =
        *results[std::max(recipe.results[i], 0)].storage().unsafeGetStorageImpl();
    DTR_REQUIRE(std::cmp_equal(result.nbytes(), value->bytes));
    runtime.device().notice(result);
    runtime.device().note_own_use(result._mutable_data_ptr_no_checks(), /*writes=*/true);
    Slot::of(*value).buffer() = std::move(result._mutable_data_ptr_no_checks());
  }
  tiler.account(op, tiler.time_of_last_call());
  return true;
}

void Tiler::account(const engine::Operator& op, engine::Nanos host_time) {
  const replay::Recipe& recipe = replay::Recipe::of(op);
  const bool is_cpu = runtime_.device().id().is_cpu();
  // An operator that is always born evicted has no other timings.
  if (is_cpu && !op.has_run) runtime_.costs().calls.add_timing(recipe.signature, host_time);
  const engine::Nanos time = !op.has_run ? 0 : is_cpu ? host_time : op.cost;
  runtime_.scopes().unreported().recompute_seconds += engine::to_seconds(time);
  runtime_.scopes().for_each_counting([&](Scope& scope) {
    Scope::Replays& replays = scope.replays[recipe.module];
    ++replays.count;
    replays.time += time;
  });
  runtime_.limiter().slowdown().add_replay(op.id, std::min(time, op.cost));
}

}  // namespace dtr::runtime
