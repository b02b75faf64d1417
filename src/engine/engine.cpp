#include "engine/engine.h"

#include <algorithm>
#include <array>
#include <utility>

#include "engine/contract.h"

namespace dtr::engine {

Engine::Engine(Backend& backend, std::unique_ptr<Policy> policy) : backend_(backend) {
  set_policy(std::move(policy));
}

Engine::~Engine() {
  for (Value* value : values_) detach_from_producer(*value);
  for (Value* value : values_) value_arena_.destroy(value);
  for (Operator* op : garbage_) operator_arena_.destroy(op);
}

void Engine::set_policy(std::unique_ptr<Policy> policy) {
  ++changes_;
  retired_policies_.push_back(std::exchange(policy_, std::move(policy)));
  if (agendas_.empty()) retired_policies_.clear();
  policy_->attach(*this);
  // A log begins with a new policy, and does not say in which order values were used before it.
  runs_ = 0;
  candidates_.clear();
  candidate_bytes_ = 0;
  reads_ = {};
  unstored_.clear();
  horizon_ = fetched_until_ = 0;
  steps_since_a_constant_left_ = kStepsToSettle;
  for (Value* value : values_) {
    value->last_run = 0;
    value->is_candidate = false;
    update_pool(*value);
    settle(*value);
  }
}

void Engine::set_observer(Observer* observer) {
  observer_ = observer;
  if (observer == nullptr) return;
  Event event;
  event.kind = Event::Kind::kConstant;
  std::vector<Value*> oldest_first = values_;
  std::ranges::sort(oldest_first, {}, &Value::id);
  for (const Value* value : oldest_first) {
    if (!value->live || value->external) continue;
    event.value = value->id;
    event.bytes = value->resident || value->offloadable ? value->bytes : 0;
    event.placement = !value->offloadable ? Placement::kFixed
                      : !value->resident  ? Placement::kOffloaded
                      : value->stored     ? Placement::kResidentAndStored
                                          : Placement::kResident;
    observer->on_event(event);
  }
}

void Engine::begin_call(std::span<Value* const> inputs, std::string_view name) {
  work_ahead(inputs, name);
  lock_and_restore(inputs);
}

void Engine::restore_as_planned(Value& value) {
  const std::array inputs{&value};
  begin_call(inputs, {});
  abandon_call(inputs);
}

void Engine::begin_overwrite(Value& value) {
  DTR_REQUIRE(value.live && value.locks > 0 && value.resident);
  await_store(value);
  if (value.offloadable) {
    discard_copy(value);
    value.was_written = true;
  } else {
    value.being_overwritten = true;
  }
}

void Engine::abandon_call(std::span<Value* const> inputs) {
  for (Value* input : inputs) unlock(*input);
}

void Engine::end_call(std::span<Value* const> inputs, std::span<Value* const> externals,
                      const CallInfo& info, std::span<NewValue> results,
                      std::unique_ptr<Payload> payload) {
  counters_.base_cost += info.cost;
  const bool traced = is_traced();
  event_.inputs.clear();
  event_.written.clear();
  ++runs_;
  for (Value* input : inputs) {
    input->last_use = now();
    input->last_run = runs_;
    input->replays_wait.reset();
    if (input->offloadable) reads_.on_read(*input);
    if (std::exchange(input->was_written, false) && input->live)
      event_.written.push_back(input->id);
    // Another thread may have taken it out of the trace while the call ran.
    if (traced && input->live && !input->external) event_.inputs.push_back(input->id);
  }
  if (!results.empty()) add_operator(inputs, externals, info, results, std::move(payload));
  abandon_call(inputs);
  if (!traced) return;
  event_.call = info;
  event_.results.clear();
  for (const NewValue& result : results) {
    event_.results.push_back({result.value->id, result.bytes, result.overwrites});
  }
  emit(Event::Kind::kCall);
}

void Engine::add_operator(std::span<Value* const> inputs, std::span<Value* const> externals,
                          const CallInfo& info, std::span<NewValue> results,
                          std::unique_ptr<Payload> payload) {
  auto* op = new (operator_arena_.allocate()) Operator;
  op->name = info.name;
  op->cost = info.cost;
  op->rows = info.rows;
  op->id = next_id_;
  op->payload = std::move(payload);
  ++operator_count_;
  const auto add_input = [&](Value* input) {
    input->consumers.push_back({op, op->inputs.size()});
    op->inputs.push_back({input, input->consumers.size() - 1});
  };
  std::ranges::for_each(inputs, add_input);
  std::ranges::for_each(externals, add_input);
  for (NewValue& result : results) {
    if (result.overwrites >= 0) {
      Value& old = *inputs[result.overwrites];
      DTR_REQUIRE(old.live && old.producer != nullptr);
      await_store(old);
      mark_dead(old);
      set_resident(old, false);
    }
    Value& value = add_value(result.bytes, std::move(result.payload));
    value.producer = op;
    recomputable_bytes_ += value.bytes;
    if (!result.born_evicted) set_resident(value, true);
    op->outputs.push_back({&value, value.bytes, result.overwrites});
    result.value = &value;
    policy_->on_created(value);
    if (!result.born_evicted) continue;
    value.born_evicted = true;
    op->has_run = false;
    ++counters_.evictions;
    update_wanted(value);
  }
}

Value& Engine::add_constant(Bytes bytes, std::unique_ptr<Payload> payload, Placement placement) {
  Value& value = add_value(bytes, std::move(payload));
  value.offloadable = placement != Placement::kFixed;
  value.stored = placement > Placement::kResident;
  value.last_run = runs_;
  if (value.offloadable) offloadable_bytes_ += bytes;
  if (value.stored) stored_bytes_ += bytes;
  set_resident(value, placement != Placement::kOffloaded);
  policy_->on_created(value);
  event_.placement = placement;
  emit(Event::Kind::kConstant, value.id, bytes);
  return value;
}

Value& Engine::add_external(std::unique_ptr<Payload> payload) {
  Value& value = add_value(0, std::move(payload));
  value.external = true;
  value.resident = true;
  return value;
}

void Engine::release(Value& value) {
  DTR_REQUIRE(value.live);
  const ValueId id = value.id;
  const bool traced = !value.external;
  mark_dead(value);
  const bool in_use = value.locks > 0 || value.pending > 0 ||
                      (value.demand > 0 && (has_tiled_in_this_step() || policy_->keeps_sources()));
  if (!in_use) free_dead(value);
  collect(value);
  drain_garbage();
  if (traced) emit(Event::Kind::kRelease, id);
}

void Engine::pin(Value& value) {
  restore(value);
  value.pinned = true;
  update_pool(value);
  emit(Event::Kind::kPin, value.id);
}

void Engine::keep(Value& value) {
  restore(value);
  DTR_REQUIRE(value.live && !value.external);
  discard_copy(value);
  stop_being_offloadable(value);
  value.being_overwritten = false;
  untracked_bytes_ += value.bytes;
  if (value.producer != nullptr) recomputable_bytes_ -= value.bytes;
  resident_bytes_ -= value.bytes;
  value.pinned = true;  // So that it leaves the pool while it still has its bytes.
  update_pool(value);
  value.bytes = 0;
  value.external = true;
  detach_from_producer(value);
  drain_garbage();
  emit(Event::Kind::kKeep, value.id);
}

void Engine::hand_over(Value& value) {
  restore(value);
  DTR_REQUIRE(value.live && value.producer != nullptr);
  await_store(value);
  untracked_bytes_ += value.bytes;
  const ValueId id = value.id;
  mark_dead(value);
  set_resident(value, false);
  collect(value);
  drain_garbage();
  emit(Event::Kind::kHandOver, id);
}

bool Engine::evict(Value& value) {
  if (can_evict(value)) try_evict(value);
  emit(Event::Kind::kEvict, value.id);
  return !value.resident;
}

void Engine::note_untracked(std::span<const Bytes> peaks, Bytes level) {
  untracked_bytes_ = level;
  if (!is_traced()) return;
  event_.peaks.assign(peaks.begin(), peaks.end());
  emit(Event::Kind::kUntracked, 0, level);
}

void Engine::note_backward() {
  if (reads_.begin_backward()) refile_candidates();
  emit(Event::Kind::kBackward);
}

void Engine::note_step() {
  has_tiled_ = false;
  steps_since_a_constant_left_ = std::min(steps_since_a_constant_left_ + 1, kStepsToSettle);
  if (reads_.begin_step()) refile_candidates();
  emit(Event::Kind::kStep);
}

Value& Engine::add_value(Bytes bytes, std::unique_ptr<Payload> payload) {
  auto slot = static_cast<std::uint32_t>(values_.size());
  if (!free_slots_.empty()) {
    slot = free_slots_.back();
    free_slots_.pop_back();
  }
  auto* value = new (value_arena_.allocate()) Value{.id = next_id_++,
                                                    .bytes = bytes,
                                                    .last_use = now(),
                                                    .live = true,
                                                    .slot = slot,
                                                    .index = values_.size(),
                                                    .payload = std::move(payload)};
  if (slot == slots_.size()) slots_.emplace_back();
  return *(slots_[slot] = values_.emplace_back(value));
}

void Engine::mark_dead(Value& value) {
  if (value.producer != nullptr) recomputable_bytes_ -= value.bytes;
  value.live = false;
  value.pinned = false;
  value.being_overwritten = false;
  update_pool(value);
  update_wanted(value);
}

void Engine::detach_from_producer(Value& value) {
  Operator* op = std::exchange(value.producer, nullptr);
  if (op == nullptr) return;
  for (Operator::Output& output : op->outputs) {
    if (output.value == &value) output.value = nullptr;
  }
  collect(*op);
}

void Engine::collect(Value& value) {
  if (value.live || value.locks > 0 || value.waiting_calls > 0 || !value.consumers.empty()) return;
  if (value.transfer == Value::Transfer::kFetch) cancel_fetch(value);
  discard_copy(value);
  if (value.resident && !value.external) free(value);
  stop_being_offloadable(value);
  policy_->on_destroyed(value);
  slots_[value.slot] = nullptr;
  free_slots_.push_back(value.slot);
  detach_from_producer(value);
  values_[value.index] = values_.back();
  values_[value.index]->index = value.index;
  values_.pop_back();
  value_arena_.destroy(&value);
}

void Engine::collect(Operator& op) {
  const auto has_value = [](const Operator::Output& output) { return output.value != nullptr; };
  if (op.pending_replays == 0 && std::ranges::none_of(op.outputs, has_value)) {
    garbage_.push_back(&op);
  }
}

void Engine::drain_garbage() {
  while (!garbage_.empty()) {
    Operator* op = garbage_.back();
    garbage_.pop_back();
    --operator_count_;
    for (const Operator::Input& input : op->inputs) {
      auto& consumers = input.value->consumers;
      const Value::Use moved = consumers.back();
      consumers[input.use] = moved;
      moved.op->inputs[moved.input].use = input.use;
      consumers.pop_back();
      collect(*input.value);
    }
    operator_arena_.destroy(op);
  }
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
