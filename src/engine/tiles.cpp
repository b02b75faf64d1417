// The part of Engine that runs operators a few rows at a time. See Note [Tiles].
#include <algorithm>

#include <tuple>
#include "engine/contract.h"
#include "engine/engine.h"

namespace dtr::engine {
namespace {

// Without a plan, a call is tiled only if a tensor of its takes this part of the room, as a loss
// holds three at once. Otherwise evicting other values does as well, with no copying of tiles.
constexpr Bytes kPartsToTile = 4;
// Such a call then streams smaller ones too, such as those of a narrower type.
constexpr Bytes kPartsToStream = 16;
// For a tensor of many times the usual size, a smaller part is enough. Making way for it would
// evict as many results, and it is too rare for its tiles to cost much.
constexpr Bytes kOutsize = 16;
constexpr Bytes kFinerPartsIfOutsize = 4;
bool is_made_by_rows(const Value& value) {
  if (value.producer == nullptr) return false;
  const Operator& op = *value.producer;
  return op.rows && op.outputs[0].value == &value && op.rows.result_bytes == value.bytes;
}

bool can_be_streamed(const Value& value) { return value.needs_replay() && is_made_by_rows(value); }

// With a workspace, such as the copy that logsumexp makes, tiles take less even by themselves.
bool saves_workspace(const RowInfo& rows) {
  return rows.whole_bytes > rows.result_bytes + 2 * rows.scratch_bytes;
}

// The scratch is an estimate, so a choice that cannot be undone leaves room for twice as much.
Bytes ample_scratch(const TiledRun& run) { return 2 * run.scratch_bytes; }

Bytes extent_of(std::span<Value* const> inputs, const RowInfo& rows) {
  Bytes extent = std::max(rows.result_bytes, rows.whole_bytes / 2);
  for (const Value* input : inputs) extent = std::max(extent, input->bytes);
  return extent;
}

Bytes missing_bytes(std::span<Value* const> inputs) {
  Bytes bytes = 0;
  for (const Value* input : inputs) bytes += input->resident ? 0 : input->bytes;
  return bytes;
}

}  // namespace

bool Engine::fits(Bytes bytes) const { return backend_.bytes_in_use() - limit_ <= -bytes; }

// Once all that can go has been evicted.
bool Engine::could_fit(Bytes bytes) const { return fits(bytes - evictable_bytes()); }

// The room is what the limit leaves for the engine's values.
bool Engine::takes_part_of_the_room(Bytes bytes, Bytes parts) const {
  const Bytes untracked = std::max<Bytes>(backend_.bytes_in_use() - resident_bytes_, 0);
  const Bytes usual = recomputable_bytes_ / std::max<Bytes>(static_cast<Bytes>(operator_count_), 1);
  if (bytes / kOutsize > usual) parts *= kFinerPartsIfOutsize;
  return bytes > (limit_ - untracked) / parts;
}

bool Engine::is_worth_streaming(const Value& value) const {
  return can_be_streamed(value) && (value.born_evicted || tiles_everything_ ||
                                    takes_part_of_the_room(value.bytes, kPartsToStream));
}

// To run whole, a call needs room for its evicted inputs too, and for what they are made from.
bool Engine::is_too_large(std::span<Value* const> inputs, const RowInfo& rows) {
  if (!takes_part_of_the_room(extent_of(inputs, rows), kPartsToTile)) return false;
  const TiledRun chain = find_chain(inputs, rows, nullptr);
  Bytes bytes = rows.whole_bytes + missing_bytes(chain.sources);
  for (const TiledRun::Streamed& streamed : chain.streamed) bytes += streamed.value->bytes;
  return !fits(chain.streamed.empty() ? bytes : bytes + ample_scratch(chain));
}

Way Engine::choose_way(std::span<Value* const> inputs, std::string_view name,
                       const CallByRows& call) {
  const bool may_wait = call.rows.may_be_born_evicted &&
                        (call.overwrites < 0 || inputs[call.overwrites]->needs_replay());
  if (const auto planned = policy_->planned_way(name)) {
    if (*planned == Way::kBornEvicted && may_wait) return Way::kBornEvicted;
    if (*planned != Way::kWhole) return Way::kByTiles;
    const Bytes needed = call.rows.whole_bytes + missing_bytes(inputs);
    // Its inputs are not locked yet, but cannot make way for it.
    Bytes own = 0;
    for (const Value* input : inputs) own += can_evict(*input) ? input->bytes : 0;
    if (fits(needed) || could_fit(needed + own)) return Way::kWhole;
  }
  if (!tiles_everything_ && !is_too_large(inputs, call.rows)) return Way::kWhole;
  return may_wait ? Way::kBornEvicted : Way::kByTiles;
}

void Engine::begin_call(std::span<Value* const> inputs, std::string_view name, CallByRows& call) {
  work_ahead(inputs, name);
  const Way way = choose_way(inputs, name, call);
  call.way = Way::kWhole;
  if (way == Way::kWhole) return lock_and_restore(inputs);

  if (way == Way::kByTiles) {
    const Value* written = call.overwrites < 0 ? nullptr : inputs[call.overwrites];
    call.run = find_chain_that_fits(inputs, call.rows, written);
  } else {
    // Even a result that is born evicted takes a tile, to find its type and its errors.
    find_chain_that_fits(inputs, {.scratch_bytes = call.rows.scratch_bytes}, nullptr);
  }
  for (Value* input : inputs) lock(*input);
  if (way == Way::kByTiles) {
    hold_chain(call.run);
    try {
      lock_and_restore(call.run.sources);
    } catch (...) {
      release_chain(call.run);
      abandon_call(inputs);
      throw;
    }
  }
  call.way = way;
  has_tiled_ = has_tiled_ || way == Way::kBornEvicted;
}

void Engine::begin_tiles(std::span<Value* const> inputs, std::string_view name, CallByRows& call) {
  if (call.way != Way::kByTiles) return;
  const Bytes needed = call.rows.result_bytes + ample_scratch(call.run);
  const auto planned = policy_->planned_way(name);
  Value* donor = nullptr;
  if (call.overwrites < 0 && (planned == Way::kOverAnInput || !fits(needed) || tiles_everything_)) {
    const bool must = planned == Way::kOverAnInput || tiles_everything_ || !could_fit(needed);
    if (must || !planned) donor = find_donor(call.run, call.rows.result_bytes, inputs, must);
  }
  if (donor != nullptr) {
    take_buffer_of(*donor, call.run);
    call.way = Way::kOverAnInput;
  } else if (call.run.streamed.empty() && !saves_workspace(call.rows) && !tiles_everything_) {
    end_tiles(call, /*has_run=*/false);
  }
}

void Engine::end_tiles(CallByRows& call, bool has_run) {
  if (call.way != Way::kByTiles && call.way != Way::kOverAnInput) return;
  if (has_run) count_streamed(call.run);
  abandon_call(call.run.sources);
  release_chain(call.run);
  drain_garbage();
  call.run = {};
  call.way = Way::kWhole;
}

// `whole` is an input that must not be streamed, or null.
TiledRun Engine::find_chain(std::span<Value* const> inputs, const RowInfo& rows,
                            const Value* whole) {
  TiledRun run{.scratch_bytes = rows.scratch_bytes};
  const auto visit = [&](Value* value) {
    if (std::ranges::count(run.sources, value) > 0 ||
        std::ranges::count(run.streamed, value, &TiledRun::Streamed::value) > 0) {
      return;
    }
    if (value == whole || run.streamed.size() == kLongestChain || !is_worth_streaming(*value)) {
      return run.sources.push_back(value);
    }
    run.streamed.push_back({value, value->producer});
    run.scratch_bytes = std::max(run.scratch_bytes, value->producer->rows.scratch_bytes);
  };
  std::ranges::for_each(inputs, visit);
  // NOLINTNEXTLINE(modernize-loop-convert): the list grows meanwhile.
  for (std::size_t i = 0; i < run.streamed.size(); ++i) {
    for (const Operator::Input& input : run.streamed[i].producer->inputs) visit(input.value);
  }
  std::ranges::sort(run.streamed, {}, [](const auto& streamed) { return streamed.value->id; });
  return run;
}

// Sources that were made whole while there was room may leave none for the run. They are evicted,
// the latest first, to be streamed in turn.
TiledRun Engine::find_chain_that_fits(std::span<Value* const> inputs, const RowInfo& rows,
                                      const Value* whole) {
  for (;;) {
    TiledRun run = find_chain(inputs, rows, whole);
    Bytes fresh_bytes = whole == nullptr ? rows.result_bytes : 0;
    Bytes source_bytes = 0;
    Value* latest = nullptr;
    for (Value* source : run.sources) {
      if (source->bytes == fresh_bytes && source->producer != nullptr) fresh_bytes = 0;
      if (!source->resident || can_evict(*source)) source_bytes += source->bytes;
      const bool could_be_streamed = source != whole && can_evict(*source) && !source->stored &&
                                     is_made_by_rows(*source) &&
                                     takes_part_of_the_room(source->bytes, kPartsToStream);
      if (could_be_streamed && (latest == nullptr || source->id > latest->id)) latest = source;
    }
    if (latest == nullptr || could_fit(source_bytes + fresh_bytes + ample_scratch(run))) return run;
    try_evict(*latest);
  }
}

// Null if the replay is better run whole.
std::shared_ptr<TiledRun> Engine::plan_tiled_replay(const Operator& op) {
  std::vector<Value*> inputs;
  for (const Operator::Input& input : op.inputs) inputs.push_back(input.value);
  const bool reads_the_unborn = std::ranges::any_of(
      inputs, [](const Value* input) { return input->born_evicted && can_be_streamed(*input); });
  if (!reads_the_unborn && !tiles_everything_ && !is_too_large(inputs, op.rows)) return nullptr;
  return std::make_shared<TiledRun>(find_chain_that_fits(inputs, op.rows, nullptr));
}

// Another thread may keep a streamed value, which would drop its producer.
void Engine::hold_chain(const TiledRun& run) {
  for (const TiledRun::Streamed& streamed : run.streamed) ++streamed.producer->pending_replays;
}

void Engine::release_chain(const TiledRun& run) {
  for (const TiledRun::Streamed& streamed : run.streamed) {
    --streamed.producer->pending_replays;
    collect(*streamed.producer);
  }
}

// The run has locked each source once, and so has its call each of `also_locked`.
Value* Engine::find_donor(const TiledRun& run, Bytes bytes, std::span<Value* const> also_locked,
                          bool even_if_needed) const {
  const auto is_needed = [&](const Value* value) { return value->live || value->pending > 0; };
  Value* best = nullptr;
  for (Value* source : run.sources) {
    const bool can_go = source->bytes == bytes && bytes > 0 && source->producer != nullptr &&
                        !source->pinned &&
                        source->locks == 1 + std::ranges::count(also_locked, source) &&
                        (!source->live || backend_.may_evict(*source));
    if (!can_go || (!even_if_needed && (is_needed(source) || policy_->keeps(*source)))) continue;
    const auto rank = [&](const Value* value) {
      return std::tuple(policy_->keeps(*value), is_needed(value), value->demand,
                        value->producer->cost);
    };
    if (best == nullptr || rank(source) < rank(best)) best = source;
  }
  return best;
}

void Engine::take_buffer_of(Value& donor, TiledRun& run) {
  await_store(donor);
  set_resident(donor, false);
  ++counters_.evictions;
  run.donor = &donor;
}

bool Engine::replay_by_tiles(Operator& op, TiledRun& run) {
  const Bytes bytes = op.outputs[0].bytes;
  const Bytes needed = bytes + ample_scratch(run);
  const bool is_in_place = op.outputs[0].overwrites >= 0;
  if (is_in_place && run.streamed.empty()) return replay(op);
  run.donor = nullptr;
  if (bytes == op.rows.result_bytes && (!fits(needed) || tiles_everything_)) {
    const bool must = tiles_everything_ || !could_fit(needed);
    if (Value* donor = find_donor(run, bytes, {}, must)) take_buffer_of(*donor, run);
  }
  if (run.donor == nullptr && run.streamed.empty() && !saves_workspace(op.rows) &&
      !tiles_everything_) {
    return replay(op);
  }
  const std::vector<ReplayOutput> outputs = lock_missed_outputs(op);
  bool filled = false;
  try {
    filled = backend_.replay_by_tiles(op, outputs, run);
  } catch (...) {
    unlock_outputs(outputs);
    throw;
  }
  count_streamed(run);
  count_replay(op);
  counters_.recompute_cost += tiling_overhead(op.cost);
  if (filled) fill_outputs(outputs);
  unlock_outputs(outputs);
  return filled;
}

void Engine::count_streamed(const TiledRun& run) {
  has_tiled_ = true;
  counters_.tiled_ops += std::ssize(run.streamed) + 1;
  for (const TiledRun::Streamed& streamed : run.streamed) {
    count_replay(*streamed.producer);
    counters_.recompute_cost += tiling_overhead(streamed.producer->cost);
  }
}

}  // namespace dtr::engine
