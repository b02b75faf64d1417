// The half of Engine that decides which values hold memory: locks, eviction and replay.
#include <algorithm>
#include <chrono>

#include "engine/engine.h"

namespace dtr::engine {

bool Engine::make_room(Bytes bytes) {
  while (backend_.bytes_in_use() > limit_ - bytes) {
    if (!evict_one()) return false;
  }
  return true;
}

bool Engine::evict_one() {
  while (!pool_.empty()) {
    const auto start = std::chrono::steady_clock::now();
    Value& victim = policy_->choose_victim(*this);
    counters_.search_time +=
        std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
    if (try_evict(victim)) return true;
  }
  return false;
}

bool Engine::try_evict(Value& value) {
  if (value.live && !backend_.may_evict(value)) {
    value.pinned = true;
    update_pool(value);
    return false;
  }
  free(value);
  ++counters_.evictions;
  return true;
}

void Engine::free(Value& value) {
  set_resident(value, false);
  backend_.free(value);
}

void Engine::lock(Value& value) {
  ++value.locks;
  update_pool(value);
}

void Engine::unlock(Value& value) {
  --value.locks;
  update_pool(value);
  collect(value);
  drain_garbage();
}

void Engine::set_resident(Value& value, bool resident) {
  if (value.resident == resident) return;
  value.resident = resident;
  resident_bytes_ += resident ? value.bytes : -value.bytes;
  update_pool(value);
}

void Engine::update_pool(Value& value) {
  const bool evictable = value.resident && value.locks == 0 && !value.pinned &&
                         value.producer != nullptr && value.bytes > 0;
  if (evictable == (value.pool_index != Value::kNowhere)) return;
  if (evictable) {
    value.pool_index = pool_.size();
    pool_.push_back(&value);
  } else {
    pool_[value.pool_index] = pool_.back();
    pool_.back()->pool_index = value.pool_index;
    pool_.pop_back();
    value.pool_index = Value::kNowhere;
  }
}

void Engine::restore(Value& value) {
  if (value.resident) return;
  Value* const values[] = {&value};
  begin_call(values, 0);
  abandon_call(values);
}

void Engine::restore_locked(std::span<Value* const> values) {
  // A replayed custom operator can read another evicted tensor, so this may be re-entered.
  const std::size_t base = replay_stack_.size();
  try {
    for (Value* value : values) {
      if (!value->resident) push_replay(*value->producer);
      while (replay_stack_.size() > base) {
        Operator& op = *replay_stack_.back();
        const auto missing = std::find_if(op.inputs.begin(), op.inputs.end(),
                                          [](const auto& input) { return !input.value->resident; });
        if (missing != op.inputs.end()) {
          push_replay(*missing->value->producer);
        } else {
          replay(op);
          pop_replay();
        }
      }
    }
  } catch (...) {
    while (replay_stack_.size() > base) pop_replay();
    if (base == 0) free_temporaries();
    throw;
  }
  if (base == 0) free_temporaries();
}

void Engine::push_replay(Operator& op) {
  replay_stack_.push_back(&op);
  ++op.pending_replays;
  for (const Operator::Input& input : op.inputs) lock(*input.value);
}

void Engine::pop_replay() {
  Operator& op = *replay_stack_.back();
  replay_stack_.pop_back();
  for (const Operator::Input& input : op.inputs) unlock(*input.value);
  --op.pending_replays;
  collect(op);
  drain_garbage();
}

void Engine::replay(Operator& op) {
  std::vector<ReplayOutput> outputs(op.outputs.size());
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const Operator::Output& output = op.outputs[i];
    if (output.value != nullptr && !output.value->resident) outputs[i].value = output.value;
    if (output.overwrites >= 0) {
      const Value& old = *op.inputs[output.overwrites].value;
      outputs[i].steals = old.locks == 1 && old.producer != nullptr;
    }
  }
  const auto forget_stolen = [&] {
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (outputs[i].steals) set_resident(*op.inputs[op.outputs[i].overwrites].value, false);
    }
  };
  try {
    backend_.replay(op, outputs);
  } catch (...) {
    forget_stolen();
    throw;
  }
  forget_stolen();

  ++counters_.recomputed_ops;
  counters_.recompute_cost += op.cost;
  for (const Operator::Input& input : op.inputs) input.value->last_use = now();
  for (const ReplayOutput& output : outputs) {
    Value* value = output.value;
    if (value == nullptr) continue;
    value->last_use = now();
    set_resident(*value, true);
    if (!value->live && !value->temporary) {
      value->temporary = true;
      temporaries_.push_back(value);
    }
  }
}

void Engine::free_temporaries() {
  for (Value* value : temporaries_) {
    value->temporary = false;
    if (value->resident && value->locks == 0) free(*value);
  }
  temporaries_.clear();
}

}  // namespace dtr::engine
