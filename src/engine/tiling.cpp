#include "engine/tiling.h"

#include <algorithm>
#include <tuple>

#include "engine/splitter.h"

namespace dtr::engine {
namespace {

// Without a plan, a call is tiled only if one of its tensors is larger than the room divided by
// this, as a loss holds three at once. Otherwise evicting other values does as well, with no
// copying of tiles.
constexpr Bytes kPartsToTile = 4;

// With a workspace, such as the copy that logsumexp makes, tiles take less even by themselves.
bool saves_workspace(const RowInfo& rows) {
  return rows.whole_bytes > rows.result_bytes + rows.narrow_bytes + 2 * rows.scratch_bytes;
}

Bytes extent_of(std::span<Value* const> inputs, const RowInfo& rows) {
  Bytes extent = std::max(rows.result_bytes, rows.whole_bytes / 2);
  for (const Value* input : inputs) extent = std::max(extent, input->bytes);
  return extent;
}

Readers readers_of(std::span<Value* const> inputs, const RowInfo& rows) {
  Readers readers;
  readers.add(inputs, rows);
  return readers;
}

Bytes missing_bytes(std::span<Value* const> inputs) {
  Bytes bytes = 0;
  for (const Value* input : inputs) bytes += input->is_resident() ? 0 : input->bytes;
  return bytes;
}

}  // namespace

void Tiling::begin_step() {
  has_tiled_ = false;
  chains_.has_split = false;
}

bool Tiling::may_tile(Bytes bytes) const {
  return has_tiled_in_this_step() || chains_.takes_part_of_the_room(bytes, 2 * kPartsToTile);
}

// To run whole, a call needs room for its evicted inputs too, and for what they are made from.
bool Tiling::is_too_large(Values inputs, const RowInfo& rows) const {
  const Bytes extent = extent_of(inputs, rows);
  // A step that splits calls makes no wide value whole just because it fits for the moment.
  if ((chains_.has_split || rows.is_split()) && Splitter::is_wide(extent, residency_.room()))
    return true;
  if (!chains_.takes_part_of_the_room(extent, kPartsToTile)) return false;
  const TiledRun chain = chains_.find(readers_of(inputs, rows));
  Bytes bytes = rows.whole_bytes + missing_bytes(chain.sources);
  for (const TiledRun::Streamed& streamed : chain.streamed) {
    for (const Operator::Output& output : streamed.producer->outputs) bytes += output.bytes;
  }
  const bool needs_tiles = !chain.streamed.empty() || rows.is_split();
  return !context_.fits(needs_tiles ? bytes + ample_scratch(chain) : bytes);
}

Way Tiling::choose_way(Values inputs, std::string_view name, const CallByRows& call) const {
  const bool may_stay_unborn = call.rows.may_be_born_evicted &&
                               (call.overwrites < 0 || inputs[call.overwrites]->needs_replay());
  if (call.rows.waits && may_stay_unborn) return Way::kBornEvicted;
  if (const auto planned = context_.policy->planned_way(name)) {
    if (*planned == Way::kBornEvicted && may_stay_unborn) return Way::kBornEvicted;
    if (*planned != Way::kWhole) return Way::kByTiles;
    const Bytes needed = call.rows.whole_bytes + missing_bytes(inputs);
    // Its inputs are not locked yet, but cannot make way for it.
    Bytes own = 0;
    for (const Value* input : inputs) own += residency_.can_evict(*input) ? input->bytes : 0;
    if (context_.fits(needed) || chains_.could_fit(needed + own)) return Way::kWhole;
  }
  if (!tiles_everything() && !is_too_large(inputs, call.rows)) return Way::kWhole;
  return may_stay_unborn ? Way::kBornEvicted : Way::kByTiles;
}

Way Tiling::plan_call(Values inputs, std::string_view name, CallByRows& call) {
  Way way = choose_way(inputs, name, call);
  if (call.rows.is_split()) {
    chains_.has_split = true;
    if (way == Way::kWhole) way = Way::kByTiles;
  }
  if (way == Way::kWhole) return way;
  Readers readers = readers_of(inputs, call.rows);
  if (way == Way::kByTiles) {
    if (call.overwrites >= 0) {
      readers.whole.push_back(inputs[call.overwrites]);
      readers.result_bytes = 0;
    }
    call.run = chains_.find_one_that_fits(readers);
    // What a call overwrites may have been made whole while there was room, and now be in the way.
    const bool gives_way = call.overwrites >= 0 && call.rows.may_be_born_evicted &&
                           !chains_.could_barely_fit(readers) &&
                           chains_.evict_to_stream(*inputs[call.overwrites]);
    if (!gives_way) return way;
    call.run = {};
    readers = readers_of(inputs, call.rows);
  }
  // Even a result that is born evicted takes a tile, to find its type and its errors.
  readers.result_bytes = readers.narrow_bytes = 0;
  chains_.find_one_that_fits(std::move(readers));
  has_tiled_ = true;
  return Way::kBornEvicted;
}

std::shared_ptr<TiledRun> Tiling::plan_replay(const Operator& op) {
  if (op.rows.waits) {
    if (auto run = plan_with_riders(op)) return run;
  }
  Readers readers;
  readers.add(op);
  const bool reads_the_unborn = std::ranges::any_of(readers.inputs, [](const Value* input) {
    return input->born_evicted && ChainFinder::can_be_streamed(*input);
  });
  if (!op.rows.is_split() && !reads_the_unborn && !tiles_everything() &&
      !is_too_large(readers.inputs, op.rows)) {
    return nullptr;
  }
  return std::make_shared<TiledRun>(chains_.find_one_that_fits(std::move(readers)));
}

// Takes along each waiting call for which there is room. Null if there is none.
std::shared_ptr<TiledRun> Tiling::plan_with_riders(const Operator& op) {
  std::erase_if(waiting_, [&](Value::Handle handle) {
    const Value* value = graph_.find(handle);
    return value == nullptr || !value->is_live() || !value->needs_replay();
  });
  Readers readers;
  readers.add(op);
  std::vector<TiledRun::Streamed> riders;
  for (const Value::Handle handle : waiting_) {
    Operator* const rider = graph_.find(handle)->producer;
    if (rider == &op || rider->pending_replays > 0) continue;
    Readers more = readers;
    more.add(*rider);
    if (!chains_.could_barely_fit(more)) continue;
    readers = std::move(more);
    riders.push_back({nullptr, rider});
  }
  if (riders.empty()) return nullptr;
  auto run = std::make_shared<TiledRun>(chains_.find(readers));
  run->riders = std::move(riders);
  return run;
}

std::vector<Value*> Tiling::find_sources_if_split(Value& value) const {
  const TiledRun run = chains_.find({.inputs = {&value}});
  const bool is_split = std::ranges::any_of(
      run.streamed, [](const TiledRun::Streamed& one) { return one.producer->rows.is_split(); });
  return is_split ? run.sources : std::vector<Value*>();
}

void Tiling::hold_chain(const TiledRun& run) {
  for (const TiledRun::Streamed& streamed : run.streamed) ++streamed.producer->pending_replays;
  for (const TiledRun::Streamed& rider : run.riders) ++rider.producer->pending_replays;
}

void Tiling::release_chain(const TiledRun& run) {
  for (const auto* list : {&run.streamed, &run.riders}) {
    for (const TiledRun::Streamed& one : *list) {
      --one.producer->pending_replays;
      graph_.discard_if_unused(*one.producer);
    }
  }
}

// A source can be the donor only if all its locks are this run's own: one as a source, and one more
// if it is in `also_locked`.
void Tiling::take_donor(TiledRun& run, Bytes bytes, Values also_locked, bool even_if_needed) {
  const auto is_needed = [&](const Value* value) { return value->is_live() || value->pending > 0; };
  Value* best = nullptr;
  for (Value* source : run.sources) {
    const bool can_go = source->bytes == bytes && bytes > 0 && source->producer != nullptr &&
                        !source->is_anchored() &&
                        source->locks == 1 + std::ranges::count(also_locked, source) &&
                        (!source->is_live() || context_.memory->may_evict(*source));
    if (!can_go || (!even_if_needed && (is_needed(source) || context_.policy->retains(*source))))
      continue;
    const auto rank = [&](const Value* value) {
      return std::tuple(context_.policy->retains(*value), is_needed(value), value->demand,
                        value->producer->cost);
    };
    if (best == nullptr || rank(source) < rank(best)) best = source;
  }
  if (best == nullptr) return;
  transfers_.end_store(*best);
  residency_.take_buffer(*best);
  ++context_.counters.evictions;
  run.donor = best;
}

bool Tiling::wait_for_donors(const TiledRun& run, Bytes result_bytes) {
  return std::ranges::all_of(run.sources, [&](const Value* source) {
    return source->bytes != result_bytes || transfers_.wait_for(*source);
  });
}

bool Tiling::gains(const TiledRun& run, const RowInfo& rows) const {
  return rows.is_split() || run.donor != nullptr || !run.streamed.empty() ||
         saves_workspace(rows) || tiles_everything();
}

bool Tiling::begin_call(Values inputs, std::string_view name, CallByRows& call) {
  const Bytes needed = call.rows.result_bytes + ample_scratch(call.run);
  const auto planned = context_.policy->planned_way(name);
  if (call.overwrites < 0 &&
      (planned == Way::kOverAnInput || !context_.fits(needed) || tiles_everything())) {
    const bool must =
        planned == Way::kOverAnInput || tiles_everything() || !chains_.could_fit(needed);
    if (must || !planned) take_donor(call.run, call.rows.result_bytes, inputs, must);
  }
  if (call.run.donor != nullptr) call.way = Way::kOverAnInput;
  return gains(call.run, call.rows);
}

bool Tiling::begin_replay(const Operator& op, TiledRun& run) {
  const Bytes bytes = op.outputs[0].bytes;
  const Bytes needed = bytes + ample_scratch(run);
  const bool is_in_place = op.outputs[0].overwrites >= 0;
  if (is_in_place && run.streamed.empty() && !op.rows.is_split()) return false;
  run.donor = nullptr;
  if (bytes == op.rows.result_bytes && (!context_.fits(needed) || tiles_everything())) {
    take_donor(run, bytes, {}, tiles_everything() || !chains_.could_fit(needed));
  }
  return gains(run, op.rows);
}

}  // namespace dtr::engine
