#include "engine/engine.h"

#include <algorithm>
#include <array>
#include <utility>

namespace dtr::engine {

using Kind = Value::Kind;
using Place = Value::Place;

void Engine::set_link(const Link& link) {
  if (std::exchange(context_.link, link).is_open() == link.is_open()) return;
  for (Value* value : values()) residency_.refile(*value);
}

void Engine::set_policy(std::unique_ptr<AttachedPolicy> policy) {
  ++changes_;
  retired_policies_.push_back(std::exchange(policy_, std::move(policy)));
  if (!is_working_ahead_) retired_policies_.clear();
  context_.policy = policy_.get();
  policy_->attach(*this);
  // A log begins with a new policy, and does not say in which order values were used before it.
  constants_.reset();
  for (Value* value : values()) {
    constants_.note_use(*value);
    residency_.refile(*value);
    residency_.settle(*value);
  }
}

void Engine::set_observer(Observer* observer) {
  observer_ = observer;
  if (observer == nullptr) return;
  Event event{.kind = Event::Kind::kConstant};
  std::vector<Value*> oldest_first(values().begin(), values().end());
  std::ranges::sort(oldest_first, {}, &Value::id);
  for (const Value* value : oldest_first) {
    if (!value->is_live() || value->is_external()) continue;
    event.value = value->id;
    event.bytes = value->is_resident() || value->is_offloadable() ? value->bytes : 0;
    event.placement = value->placement();
    observer->on_event(event);
  }
}

void Engine::begin_call(Values inputs, std::string_view name, CallByRows* by_rows) {
  work_ahead(inputs, name);
  const Way way = by_rows != nullptr ? tiling_.plan_call(inputs, name, *by_rows) : Way::kWhole;
  if (way == Way::kWhole) return replays_.lock_and_restore(inputs);

  for (Value* input : inputs) residency_.lock(*input);
  if (way == Way::kByTiles) {
    Tiling::hold_chain(by_rows->run);
    try {
      replays_.lock_and_restore(by_rows->run.sources);
    } catch (...) {
      tiling_.release_chain(by_rows->run);
      abandon_call(inputs);
      throw;
    }
    while (!tiling_.wait_for_donors(by_rows->run, by_rows->rows.result_bytes)) {
    }
  }
  by_rows->way = way;
}

// Lets the policy run its replays and transfers. The inputs are not locked yet, as a plan may evict
// them, but they must not vanish.
void Engine::work_ahead(Values inputs, std::string_view name) {
  const bool has_constants = residency_.offloadable_bytes() > 0;
  const bool has_work =
      policy_->reads_trace() || has_constants || !residency_.dead_in_transfer.empty();
  if (!has_work || is_working_ahead_ || !agendas_.running.empty() || name == kUnforeseen) return;
  is_working_ahead_ = true;
  for (Value* input : inputs) ++input->waiting_calls;
  try {
    transfers_.free_dead_values();
    if (policy_->reads_trace()) policy_->prepare(name);
    transfers_.free_dead_values();
    if (has_constants && !name.empty()) prefetcher_.store_and_fetch_constants();
  } catch (...) {
    is_working_ahead_ = false;
    for (Value* input : inputs) {
      --input->waiting_calls;
      residency_.collect(*input);
    }
    throw;
  }
  is_working_ahead_ = false;
  for (Value* input : inputs) --input->waiting_calls;
}

bool Engine::rerun(Operator& op) {
  if (!context_.kernels->may_rerun(op)) return true;
  const std::uint64_t changes = changes_;
  replays_.rerun(op);
  return changes_ == changes;
}

void Engine::begin_tiles(Values inputs, std::string_view name, CallByRows& call) {
  if (call.way != Way::kByTiles) return;
  if (!tiling_.begin_call(inputs, name, call)) end_tiles(call, /*has_run=*/false);
}

void Engine::end_tiles(CallByRows& call, bool has_run) {
  if (call.way != Way::kByTiles && call.way != Way::kOverAnInput) return;
  if (has_run) replays_.count_streamed(call.run);
  residency_.unlock(call.run.sources);
  tiling_.release_chain(call.run);
  residency_.collect_garbage();
  call.run = {};
  call.way = Way::kWhole;
}

void Engine::begin_overwrite(Value& value) {
  DTR_REQUIRE(value.is_live() && value.locks > 0 && value.is_resident());
  transfers_.end_store(value);
  if (value.is_offloadable()) residency_.discard_copy(value);
  value.set_being_written(true);
}

void Engine::end_call(Values inputs, Values externals, const CallInfo& info,
                      std::span<NewValue> results, std::unique_ptr<Payload> payload) {
  context_.counters.base_cost += info.cost;
  context_.counters.split_ops += info.rows.is_split() ? 1 : 0;
  const bool traced = is_traced();
  event_.inputs.clear();
  event_.written.clear();
  constants_.begin_run();
  for (Value* input : inputs) {
    input->last_use = context_.now();
    input->offloading.replays_wait.reset();
    if (input->is_offloadable()) {
      constants_.note_use(*input);
      constants_.note_first_runs_read(*input);
      if (input->is_being_written()) event_.written.push_back(input->id);
      input->set_being_written(false);
    }
    // Another thread may have taken it out of the trace while the call ran.
    if (traced && input->is_live() && !input->is_external()) event_.inputs.push_back(input->id);
  }
  if (!results.empty())
    add_results(graph_.add_operator(info, inputs, externals, std::move(payload)), results);
  abandon_call(inputs);
  if (!traced) return;
  event_.call = info;
  event_.results.clear();
  for (const NewValue& result : results) {
    event_.results.push_back({result.value->id, result.bytes, result.overwrites});
  }
  emit(Event::Kind::kCall);
}

void Engine::add_results(Operator& op, std::span<NewValue> results) {
  for (NewValue& result : results) {
    if (result.overwrites >= 0) {
      Value& old = *op.inputs[result.overwrites].value;
      DTR_REQUIRE(old.is_live() && old.producer != nullptr);
      transfers_.end_store(old);
      residency_.mark_dead(old);
      residency_.take_buffer(old);
    }
    Value& value =
        add_value({Kind::kResult, result.born_evicted ? Place::kEvicted : Place::kResident},
                  result.bytes, std::move(result.payload));
    value.producer = &op;
    value.born_evicted = result.born_evicted;
    op.outputs.push_back({&value, value.bytes, result.overwrites});
    result.value = &value;
    residency_.add(value);
    if (!result.born_evicted) continue;
    op.has_run = false;
    if (op.rows.waits) tiling_.note_waiting(value);
    ++context_.counters.evictions;
  }
}

Value& Engine::add_value(ValueState state, Bytes bytes, std::unique_ptr<Payload> payload) {
  Value& value = graph_.add_value(state, bytes, std::move(payload));
  value.last_use = context_.now();
  return value;
}

Value& Engine::add_constant(Bytes bytes, std::unique_ptr<Payload> payload, Placement placement) {
  const Kind kind = placement == Placement::kFixed ? Kind::kConstant : Kind::kOffloadable;
  const Place place = placement == Placement::kOffloaded           ? Place::kOffloaded
                      : placement == Placement::kResidentAndStored ? Place::kResidentAndStored
                                                                   : Place::kResident;
  Value& value = add_value({kind, place}, bytes, std::move(payload));
  constants_.note_use(value);
  residency_.add(value);
  event_.placement = placement;
  emit(Event::Kind::kConstant, value.id, bytes);
  return value;
}

Value& Engine::add_external(std::unique_ptr<Payload> payload) {
  return add_value({Kind::kExternal, Place::kResident}, 0, std::move(payload));
}

void Engine::release(Value& value) {
  DTR_REQUIRE(value.is_live());
  const ValueId id = value.id;
  const bool traced = !value.is_external();
  residency_.mark_dead(value);
  const bool is_a_source =
      value.demand > 0 && (tiling_.has_tiled_in_this_step() || policy_->retains_sources());
  if (value.locks == 0 && value.pending == 0 && !is_a_source) residency_.free_dead(value);
  residency_.collect(value);
  if (traced) emit(Event::Kind::kRelease, id);
}

void Engine::anchor(Value& value) {
  restore(value);
  residency_.anchor(value);
  emit(Event::Kind::kAnchor, value.id);
}

void Engine::keep(Value& value) {
  restore(value);
  DTR_REQUIRE(value.is_live() && !value.is_external());
  transfers_.end_store(value);
  untracked_bytes_ += value.bytes;
  residency_.make_external(value);
  emit(Event::Kind::kKeep, value.id);
}

void Engine::keep_dead(Value& value) {
  DTR_REQUIRE(!value.is_live() && value.locks > 0 && value.is_resident() && !value.is_external());
  transfers_.end_store(value);
  residency_.make_external(value);
}

void Engine::hand_over(Value& value) {
  restore(value);
  DTR_REQUIRE(value.is_live() && value.producer != nullptr);
  transfers_.end_store(value);
  untracked_bytes_ += value.bytes;
  const ValueId id = value.id;
  residency_.mark_dead(value);
  residency_.take_buffer(value);
  residency_.collect(value);
  emit(Event::Kind::kHandOver, id);
}

bool Engine::evict(Value& value) {
  const Residency::KeepAlive alive(residency_, value);
  while (residency_.can_evict(value)) {
    const std::uint64_t interferences = context_.interferences;
    if (evictor_.try_evict(value) || context_.interferences == interferences) break;
  }
  // Another thread may have taken it out of the trace meanwhile.
  if (!value.is_live() || value.is_external()) return false;
  emit(Event::Kind::kEvict, value.id);
  return !value.is_resident();
}

void Engine::restore(Value& value) {
  if (value.is_resident()) return;
  const std::array values{&value};
  replays_.lock_and_restore(values);
  abandon_call(values);
}

void Engine::restore_as_planned(Value& value) {
  const std::array inputs{&value};
  begin_call(inputs, {});
  abandon_call(inputs);
}

void Engine::note_untracked(std::span<const Bytes> peaks, Bytes level) {
  untracked_bytes_ = level;
  if (!is_traced()) return;
  event_.peaks.assign(peaks.begin(), peaks.end());
  emit(Event::Kind::kUntracked, 0, level);
}

void Engine::note_backward() {
  constants_.begin_backward();
  splitter_.begin_backward();
  emit(Event::Kind::kBackward);
}

void Engine::note_step() {
  tiling_.begin_step();
  splitter_.begin_step();
  constants_.begin_step();
  emit(Event::Kind::kStep);
}

void Engine::emit(Event::Kind kind, ValueId value, Bytes bytes) {
  ++changes_;
  event_.kind = kind;
  event_.value = value;
  event_.bytes = bytes;
  if (kind == Event::Kind::kStep || policy_->reads_trace()) policy_->on_event(event_);
  if (observer_ != nullptr) observer_->on_event(event_);
}

}  // namespace dtr::engine
