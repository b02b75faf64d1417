#include "engine/replays.h"

#include <algorithm>
#include <utility>

namespace dtr::engine {

void Replays::lock_and_restore(std::span<Value* const> values) {
  constexpr int kMostYields = 16;
  for (Value* value : values) residency_.lock(*value);
  if (std::ranges::all_of(values, &Value::is_resident)) return;

  if (agendas_.running.empty()) agendas_.yields_left = kMostYields;
  const auto waiting = agendas_.waiting_calls.insert(agendas_.waiting_calls.end(), values);
  try {
    while (!std::ranges::all_of(values, &Value::is_resident)) restore_missing(values);
  } catch (...) {
    agendas_.waiting_calls.erase(waiting);
    residency_.unlock(values);
    throw;
  }
  agendas_.waiting_calls.erase(waiting);
}

void Replays::restore_missing(std::span<Value* const> values) {
  const auto agenda = agendas_.running.emplace(agendas_.running.end());
  const std::uint64_t visit = graph_.new_visit();
  for (Value* value : values) {
    if (value->needs_replay()) schedule(*agenda, *value->producer, visit);
  }
  schedule_ancestors(*agenda, 0, visit);
  run(agenda);
  transfers_.fetch_all(values, /*is_for_replay=*/agendas_.scheduled_replays > 0);
}

void Replays::rerun(Operator& op) {
  const auto agenda = agendas_.running.emplace(agendas_.running.end());
  schedule(*agenda, op, graph_.new_visit());
  run(agenda);
}

void Replays::schedule(Agenda& agenda, Operator& op, std::uint64_t visit) {
  if (std::exchange(op.visit, visit) == visit) return;
  agenda.push_back({&op, false, op.rows ? tiling_.plan_replay(op) : nullptr});
  ++agendas_.scheduled_replays;
  ++op.pending_replays;
  if (agenda.back().tiles) Tiling::hold_chain(*agenda.back().tiles);
  agenda.back().for_each_input([&](Value& input) {
    ++input.pending;
    residency_.refile(input);
  });
}

// Adds all that the replays from `first` up need, and puts the earliest on top.
void Replays::schedule_ancestors(Agenda& agenda, std::size_t first, std::uint64_t visit) {
  for (std::size_t i = first; i < agenda.size(); ++i) {
    const Replay replay = agenda[i];  // A copy, as the agenda grows.
    replay.for_each_input([&](Value& input) {
      if (input.needs_replay()) schedule(agenda, *input.producer, visit);
    });
  }
  std::ranges::sort(std::span(agenda).subspan(first), std::greater<>(),
                    [](const Replay& replay) { return replay.op->id; });
}

void Replays::run(std::list<Agenda>::iterator agenda) {
  try {
    while (!agenda->empty()) {
      advance(*agenda);
      transfers_.free_dead_values();
    }
  } catch (...) {
    while (!agenda->empty()) unschedule_next(*agenda);
    agendas_.running.erase(agenda);
    throw;
  }
  agendas_.running.erase(agenda);
}

// Runs the next replay, or drops it if it is not needed any more, or sees to what it lacks.
void Replays::advance(Agenda& agenda) {
  Operator& op = *agenda.back().op;
  if (std::ranges::none_of(op.outputs, [&](auto& output) { return is_missed(output.value); })) {
    return unschedule_next(agenda);
  }
  const Replay next = agenda.back();  // A copy, as the agenda grows.
  if (!std::exchange(agenda.back().has_locked_inputs, true)) {
    next.for_each_input([&](Value& input) {
      residency_.lock(input);
      --input.pending;
    });
  }
  next.for_each_input([&](Value& input) {
    if (input.is_being_overwritten()) give_up_buffer(input);
  });
  const std::size_t top = agenda.size();
  const std::uint64_t visit = graph_.new_visit();
  next.for_each_input([&](Value& input) {
    if (input.needs_replay()) schedule(agenda, *input.producer, visit);
  });
  if (agenda.size() > top) return schedule_ancestors(agenda, top, visit);

  std::vector<Value*> offloaded;
  next.for_each_input([&](Value& input) {
    if (!input.is_resident()) offloaded.push_back(&input);
  });
  if (!offloaded.empty()) return transfers_.fetch_all(offloaded, /*is_for_replay=*/true);
  if (wait_for_buffers_to_take(next) && replay(op, next.tiles.get())) unschedule_next(agenda);
}

// A replay may write its result over an input, whose store must have ended by then.
bool Replays::wait_for_buffers_to_take(const Replay& replay) {
  const Operator& op = *replay.op;
  if (replay.tiles) return tiling_.wait_for_donors(*replay.tiles, op.outputs[0].bytes);
  return std::ranges::all_of(op.outputs, [&](const Operator::Output& output) {
    return output.overwrites < 0 || transfers_.wait_for(*op.inputs[output.overwrites].value);
  });
}

void Replays::unschedule_next(Agenda& agenda) {
  const Replay replay = std::move(agenda.back());
  agenda.pop_back();
  replay.for_each_input([&](Value& input) {
    --(replay.has_locked_inputs ? input.locks : input.pending);
    residency_.settle(input);
    residency_.refile(input);
  });
  if (--agendas_.scheduled_replays == 0) residency_.are_pending_evictable = false;
  if (replay.tiles) tiling_.release_chain(*replay.tiles);
  --replay.op->pending_replays;
  graph_.discard_if_unused(*replay.op);
  residency_.collect_garbage();
}

// False if the run was spoiled, and must be repeated.
bool Replays::replay(Operator& op, TiledRun* tiles) {
  if (tiles != nullptr && !tiling_.begin_replay(op, *tiles)) tiles = nullptr;
  const std::vector<ReplayOutput> outputs = lock_outputs(op, /*may_steal=*/tiles == nullptr);
  const auto riders = tiles != nullptr ? lock_riders(*tiles) : std::span<TiledRun::Streamed>();
  bool has_filled = false;
  try {
    has_filled = context_.kernels->replay(op, outputs, tiles);
  } catch (...) {
    unlock_outputs(op, outputs);
    unlock_riders(riders, /*has_filled=*/false);
    throw;
  }
  if (tiles != nullptr) count_streamed(*tiles);
  count(op, /*is_tiled=*/tiles != nullptr);
  for (const ReplayOutput& output : outputs) {
    if (has_filled && output.value != nullptr) note_filled(*output.value);
  }
  unlock_outputs(op, outputs);
  unlock_riders(riders, has_filled);
  return has_filled;
}

void Replays::note_filled(Value& value) {
  // Another thread may have been quicker, and have stored the value since.
  if (!value.needs_replay()) return;
  value.last_use = context_.now();
  residency_.set_place(value, Value::Place::kResident);
}

std::span<TiledRun::Streamed> Replays::lock_riders(TiledRun& run) {
  for (TiledRun::Streamed& rider : run.riders) {
    Value* const value = rider.producer->outputs[0].value;
    rider.value = is_missed(value) ? value : nullptr;
    if (rider.value != nullptr) residency_.lock(*value);
  }
  return run.riders;
}

void Replays::unlock_riders(std::span<const TiledRun::Streamed> riders, bool has_filled) {
  for (const TiledRun::Streamed& rider : riders) {
    if (rider.value == nullptr) continue;
    if (has_filled) {
      ++context_.counters.tiled_ops;
      count(*rider.producer, /*is_tiled=*/true);
      note_filled(*rider.value);
    }
    residency_.unlock(*rider.value);
  }
}

// The program may release an output while the kernel runs, so the missed ones are locked.
std::vector<ReplayOutput> Replays::lock_outputs(const Operator& op, bool may_steal) {
  std::vector<ReplayOutput> outputs(op.outputs.size());
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (is_missed(op.outputs[i].value)) residency_.lock(*(outputs[i].value = op.outputs[i].value));
    if (!may_steal || op.outputs[i].overwrites < 0) continue;
    Value& old = *op.inputs[op.outputs[i].overwrites].value;
    outputs[i].steals = old.locks == 1 && old.pending == 0 && old.producer != nullptr &&
                        !context_.policy->retains(old);
    old.set_being_written(outputs[i].steals);
    if (outputs[i].steals) transfers_.end_store(old);
  }
  return outputs;
}

void Replays::unlock_outputs(const Operator& op, std::span<const ReplayOutput> outputs) {
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].steals) continue;
    Value& old = *op.inputs[op.outputs[i].overwrites].value;
    if (old.is_being_overwritten()) give_up_buffer(old);
  }
  for (const ReplayOutput& output : outputs) {
    if (output.value != nullptr) residency_.unlock(*output.value);
  }
}

// Leaves the buffer to the kernel that is overwriting it.
void Replays::give_up_buffer(Value& value) {
  if (value.is_live()) context_.kernels->surrender(value);
  DTR_REQUIRE(!value.is_live());
  value.set_being_written(false);
  residency_.take_buffer(value);
}

bool Replays::is_missed(const Value* value) const {
  return value != nullptr && value->needs_replay() &&
         (value->wanted || value->pending > 0 || value->locks > 0 ||
          context_.policy->retains(*value));
}

void Replays::count_streamed(const TiledRun& run) {
  tiling_.note_tiled();
  context_.counters.tiled_ops += std::ssize(run.streamed) + 1;
  for (const TiledRun::Streamed& streamed : run.streamed)
    count(*streamed.producer, /*is_tiled=*/true);
}

void Replays::count(Operator& op, bool is_tiled) {
  Counters& counters = context_.counters;
  ++op.replays;
  ++counters.recomputed_ops;
  if (std::exchange(op.has_run, true)) counters.recompute_cost += op.cost;
  constants_.begin_run();
  for (const Operator::Input& input : op.inputs) {
    input.value->last_use = context_.now();
    constants_.note_use(*input.value);
  }
  if (is_tiled) counters.recompute_cost += tiling_overhead(op.cost, op.rows);
}

}  // namespace dtr::engine
