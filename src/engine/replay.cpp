// The part of Engine that recomputes.
//
// Note [Replay order]
// The missing ancestors of a value are replayed in the order of their first runs, and each dead
// intermediate goes after its last reader. That takes the memory of a forward pass that saves
// nothing. Until a replay's turn comes its inputs are only pending: they are evicted when nothing
// else is left. A replay that finds an input gone locks all of them and schedules the ancestors
// again, so every restore ends. As the very last resort, a few times for each restore, an input
// that is locked only by calls and replays which still wait for another input yields its memory.
//
// Note [Replays in flight]
// A driver lets go of its lock while a replayed kernel runs, so other threads may use the engine,
// and so may the kernel. None of them ever waits for that replay, which might be waiting for them:
//
//     y = f(x)    # Evicted. Thread A is recomputing it.
//     y.sum()     # Thread B runs f too. The first to finish fills y, and the other drops its
//     result.
//
// Each restore has an agenda of its own, and a replay's inputs and outputs are locked while it is
// in flight. If a replay needs a value whose buffer some kernel is overwriting, the value gives
// that buffer up and is recomputed. At worst that costs a second run of an operator.
#include <algorithm>
#include <array>
#include <utility>

#include "engine/contract.h"
#include "engine/engine.h"

namespace dtr::engine {

void Engine::restore(Value& value) {
  if (value.resident) return;
  const std::array values{&value};
  lock_and_restore(values);
  abandon_call(values);
}

void Engine::lock_and_restore(std::span<Value* const> values) {
  bool complete = true;
  for (Value* value : values) {
    lock(*value);
    complete = complete && value->resident;
  }
  if (complete) return;

  if (agendas_.empty()) yields_left_ = kMostYields;
  const auto waiting = waiting_inputs_.insert(waiting_inputs_.end(), values);
  try {
    while (!std::ranges::all_of(values, &Value::resident)) restore_missing(values);
  } catch (...) {
    waiting_inputs_.erase(waiting);
    abandon_call(values);
    throw;
  }
  waiting_inputs_.erase(waiting);
}

void Engine::restore_missing(std::span<Value* const> values) {
  const auto agenda = agendas_.emplace(agendas_.end());
  new_visit();
  for (Value* value : values) {
    if (value->needs_replay()) push_replay(*agenda, *value->producer);
  }
  schedule_ancestors(*agenda, 0);
  run_replays(agenda);
  fetch_all(values);
}

// The inputs are not locked yet, as a plan may evict them. But they must not vanish.
void Engine::work_ahead(std::span<Value* const> inputs, std::string_view name) {
  const bool has_constants = offloadable_bytes_ > 0;
  if (!(policy_->reads_trace() || has_constants) || !agendas_.empty() || name == kUnforeseen)
    return;
  for (Value* input : inputs) ++input->waiting_calls;
  try {
    if (policy_->reads_trace()) policy_->prepare(name);
    if (has_constants && !name.empty()) transfer_ahead();
  } catch (...) {
    for (Value* input : inputs) {
      --input->waiting_calls;
      collect(*input);
    }
    drain_garbage();
    throw;
  }
  for (Value* input : inputs) --input->waiting_calls;
}

bool Engine::rerun(Operator& op) {
  if (!backend_.may_rerun(op)) return true;
  const std::uint64_t changes = changes_;
  const auto agenda = agendas_.emplace(agendas_.end());
  new_visit();
  push_replay(*agenda, op);
  run_replays(agenda);
  return changes_ == changes;
}

void Engine::push_replay(Agenda& agenda, Operator& op) {
  if (op.visit == visits_) return;
  op.visit = visits_;
  agenda.push_back({&op, false, op.rows ? plan_tiled_replay(op) : nullptr});
  ++scheduled_replays_;
  ++op.pending_replays;
  if (agenda.back().tiles) hold_chain(*agenda.back().tiles);
  agenda.back().for_each_input([&](Value& input) {
    ++input.pending;
    update_pool(input);
  });
}

// Adds all that the replays from `first` up need, and puts the earliest on top.
void Engine::schedule_ancestors(Agenda& agenda, std::size_t first) {
  for (std::size_t i = first; i < agenda.size(); ++i) {
    const Replay replay = agenda[i];  // A copy, as the agenda grows.
    replay.for_each_input([&](Value& input) {
      if (input.needs_replay()) push_replay(agenda, *input.producer);
    });
  }
  std::ranges::sort(std::span(agenda).subspan(first), std::greater<>(),
                    [](const Replay& replay) { return replay.op->id; });
}

void Engine::run_replays(std::list<Agenda>::iterator agenda) {
  try {
    while (!agenda->empty()) advance(*agenda);
  } catch (...) {
    while (!agenda->empty()) pop_replay(*agenda);
    agendas_.erase(agenda);
    throw;
  }
  agendas_.erase(agenda);
}

// Runs the next replay, or drops it if it is not needed any more, or schedules what it lacks.
void Engine::advance(Agenda& agenda) {
  Operator& op = *agenda.back().op;
  if (std::ranges::none_of(op.outputs, [&](auto& output) { return is_missed(output.value); })) {
    return pop_replay(agenda);
  }
  const Replay next = agenda.back();  // A copy, as the agenda grows.
  if (!std::exchange(agenda.back().locked, true)) {
    next.for_each_input([&](Value& input) {
      lock(input);
      --input.pending;
    });
  }
  next.for_each_input([&](Value& input) {
    if (input.being_overwritten) give_up_buffer(input);
  });
  const std::size_t top = agenda.size();
  new_visit();
  next.for_each_input([&](Value& input) {
    if (input.needs_replay()) push_replay(agenda, *input.producer);
  });
  if (agenda.size() > top) return schedule_ancestors(agenda, top);

  std::vector<Value*> offloaded;
  next.for_each_input([&](Value& input) {
    if (!input.resident) offloaded.push_back(&input);
  });
  if (!offloaded.empty()) return fetch_all(offloaded);
  if (next.tiles ? replay_by_tiles(op, *next.tiles) : replay(op)) pop_replay(agenda);
}

// Leaves the buffer to the kernel that is overwriting it.
void Engine::give_up_buffer(Value& value) {
  if (value.live) backend_.surrender(value);
  DTR_REQUIRE(!value.live);
  value.being_overwritten = false;
  set_resident(value, false);
}

void Engine::pop_replay(Agenda& agenda) {
  const Replay replay = std::move(agenda.back());
  agenda.pop_back();
  replay.for_each_input([&](Value& input) {
    --(replay.locked ? input.locks : input.pending);
    settle(input);
    update_pool(input);
  });
  if (--scheduled_replays_ == 0) pending_exposed_ = false;
  if (replay.tiles) release_chain(*replay.tiles);
  --replay.op->pending_replays;
  collect(*replay.op);
  drain_garbage();
}

bool Engine::is_missed(const Value* value) const {
  return value != nullptr && value->needs_replay() &&
         (value->wanted || value->pending > 0 || value->locks > 0 || policy_->keeps(*value));
}

bool Engine::replay(Operator& op) {
  std::vector<ReplayOutput> outputs = lock_missed_outputs(op);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (op.outputs[i].overwrites < 0) continue;
    Value& old = *op.inputs[op.outputs[i].overwrites].value;
    outputs[i].steals =
        old.locks == 1 && old.pending == 0 && old.producer != nullptr && !policy_->keeps(old);
    old.being_overwritten = outputs[i].steals;
    if (outputs[i].steals) await_store(old);
  }
  const auto forget_stolen = [&] {
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (!outputs[i].steals) continue;
      Value& old = *op.inputs[op.outputs[i].overwrites].value;
      if (old.being_overwritten) give_up_buffer(old);
    }
  };
  bool filled = false;
  try {
    filled = backend_.replay(op, outputs);
  } catch (...) {
    forget_stolen();
    unlock_outputs(outputs);
    throw;
  }
  count_replay(op);
  if (filled) fill_outputs(outputs);
  forget_stolen();
  unlock_outputs(outputs);
  return filled;
}

// The program may release an output while the kernel runs.
std::vector<ReplayOutput> Engine::lock_missed_outputs(const Operator& op) {
  std::vector<ReplayOutput> outputs(op.outputs.size());
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (is_missed(op.outputs[i].value)) lock(*(outputs[i].value = op.outputs[i].value));
  }
  return outputs;
}

void Engine::count_replay(Operator& op) {
  ++op.replays;
  ++counters_.recomputed_ops;
  if (std::exchange(op.has_run, true)) counters_.recompute_cost += op.cost;
  ++runs_;
  for (const Operator::Input& input : op.inputs) {
    input.value->last_use = now();
    input.value->last_run = runs_;
  }
}

void Engine::fill_outputs(std::span<const ReplayOutput> outputs) {
  for (const ReplayOutput& output : outputs) {
    // One that has been stored meanwhile comes back by a fetch.
    if (output.value == nullptr || (output.value->stored && !output.value->resident)) continue;
    output.value->last_use = now();
    set_resident(*output.value, true);
  }
}

void Engine::unlock_outputs(std::span<const ReplayOutput> outputs) {
  for (const ReplayOutput& output : outputs) {
    if (output.value != nullptr) unlock(*output.value);
  }
}

void Engine::expose_pending() {
  if (scheduled_replays_ == 0 || std::exchange(pending_exposed_, true)) return;
  for (const Agenda& agenda : agendas_) {
    for (const Replay& replay : agenda) {
      replay.for_each_input([&](Value& input) { update_pool(input); });
    }
  }
}

}  // namespace dtr::engine
