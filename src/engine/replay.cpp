// The part of Engine that recomputes.
//
// Note [Replay order]
// The missing ancestors of a value are replayed in the order of their first runs, and each dead
// intermediate goes after its last reader. That takes the memory of a forward pass that saves
// nothing. Until a replay's turn comes its inputs are only pending: they are evicted when nothing
// else is left. A replay that finds an input gone locks all of them and schedules the ancestors
// again, so every restore ends.
#include <algorithm>
#include <array>
#include <utility>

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

  // A replayed custom operator can read another evicted tensor, so this may be re-entered.
  const std::size_t base = replay_stack_.size();
  new_visit();
  for (Value* value : values) {
    if (!value->resident) push_replay(*value->producer);
  }
  schedule_ancestors(base);
  try {
    run_replays(base);
  } catch (...) {
    abandon_call(values);
    throw;
  }
}

void Engine::rerun(Operator& op) {
  const std::size_t base = replay_stack_.size();
  new_visit();
  push_replay(op);
  run_replays(base);
}

void Engine::push_replay(Operator& op) {
  if (op.visit == visits_) return;
  op.visit = visits_;
  replay_stack_.push_back({&op, false});
  ++op.pending_replays;
  for (const Operator::Input& input : op.inputs) {
    ++input.value->pending;
    update_pool(*input.value);
  }
}

// Adds all that the replays from `first` up need, and puts the earliest on top.
void Engine::schedule_ancestors(std::size_t first) {
  for (std::size_t i = first; i < replay_stack_.size(); ++i) {
    for (const Operator::Input& input : replay_stack_[i].op->inputs) {
      if (!input.value->resident) push_replay(*input.value->producer);
    }
  }
  std::ranges::sort(std::span(replay_stack_).subspan(first), std::greater<>(),
                    [](const Replay& replay) { return replay.op->id; });
}

void Engine::run_replays(std::size_t base) {
  try {
    while (replay_stack_.size() > base) {
      Operator& op = *replay_stack_.back().op;
      if (std::ranges::none_of(op.outputs, [&](auto& output) { return is_missed(output.value); })) {
        pop_replay();
        continue;
      }
      if (!std::exchange(replay_stack_.back().locked, true)) {
        for (const Operator::Input& input : op.inputs) {
          lock(*input.value);
          --input.value->pending;
        }
      }
      const std::size_t top = replay_stack_.size();
      new_visit();
      for (const Operator::Input& input : op.inputs) {
        if (!input.value->resident) push_replay(*input.value->producer);
      }
      if (replay_stack_.size() > top) {
        schedule_ancestors(top);
      } else {
        replay(op);
        pop_replay();
      }
    }
  } catch (...) {
    while (replay_stack_.size() > base) pop_replay();
    throw;
  }
}

void Engine::pop_replay() {
  const auto [op, locked] = replay_stack_.back();
  replay_stack_.pop_back();
  for (const Operator::Input& input : op->inputs) {
    --(locked ? input.value->locks : input.value->pending);
    settle(*input.value);
    update_pool(*input.value);
  }
  if (replay_stack_.empty()) pending_exposed_ = false;
  --op->pending_replays;
  collect(*op);
  drain_garbage();
}

bool Engine::is_missed(const Value* value) const {
  return value != nullptr && !value->resident &&
         (value->wanted || value->pending > 0 || value->locks > 0 || policy_->keeps(*value));
}

void Engine::replay(Operator& op) {
  std::vector<ReplayOutput> outputs(op.outputs.size());
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const Operator::Output& output = op.outputs[i];
    if (is_missed(output.value)) outputs[i].value = output.value;
    if (output.overwrites >= 0) {
      const Value& old = *op.inputs[output.overwrites].value;
      outputs[i].steals =
          old.locks == 1 && old.pending == 0 && old.producer != nullptr && !policy_->keeps(old);
    }
  }
  const auto forget_stolen = [&] {
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (outputs[i].steals) set_resident(*op.inputs[op.outputs[i].overwrites].value, false);
    }
  };
  // The program may release an output while the kernel runs.
  for (const ReplayOutput& output : outputs) {
    if (output.value != nullptr) lock(*output.value);
  }
  const auto unlock_outputs = [&] {
    for (const ReplayOutput& output : outputs) {
      if (output.value != nullptr) unlock(*output.value);
    }
  };
  try {
    backend_.replay(op, outputs);
  } catch (...) {
    forget_stolen();
    unlock_outputs();
    throw;
  }

  ++counters_.recomputed_ops;
  counters_.recompute_cost += op.cost;
  for (const Operator::Input& input : op.inputs) input.value->last_use = now();
  for (const ReplayOutput& output : outputs) {
    if (output.value == nullptr) continue;
    output.value->last_use = now();
    set_resident(*output.value, true);
  }
  forget_stolen();
  unlock_outputs();
}

void Engine::expose_pending() {
  if (replay_stack_.empty() || std::exchange(pending_exposed_, true)) return;
  for (const Replay& replay : replay_stack_) {
    for (const Operator::Input& input : replay.op->inputs) update_pool(*input.value);
  }
}

}  // namespace dtr::engine
