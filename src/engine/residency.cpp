// The part of Engine that decides which values hold memory.
#include <algorithm>
#include <chrono>

#include "engine/contract.h"
#include "engine/engine.h"

namespace dtr::engine {

bool Engine::make_room(Bytes bytes) {
  // In this form nothing overflows, even for kNoLimit and a huge or negative request.
  while (backend_.bytes_in_use() - limit_ > -bytes) {
    if (!evict_one()) return false;
  }
  return true;
}

bool Engine::evict_one() {
  while (true) {
    if (cancel_a_fetch(/*even_if_planned=*/false)) return true;
    Value* victim = choose_victim();
    if (victim == nullptr) {
      expose_pending();
      victim = choose_victim();
    }
    if (victim == nullptr) return cancel_a_fetch(/*even_if_planned=*/true) || evict_waiting_input();
    if (try_evict(*victim)) return true;
  }
}

Value* Engine::choose_victim() {
  if (Value* offered = policy_->offer()) return offered;
  if (pool_.empty()) return choose_constant(Urgency::kLastResort);
  const auto start = std::chrono::steady_clock::now();
  Value& victim = policy_->choose_victim();
  DTR_REQUIRE(victim.pool_index != Value::kNowhere);
  counters_.search_time +=
      std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  return link_.is_open() ? &weigh_offloading(victim) : &victim;
}

// The waiter that will run last yields first, and of its inputs the cheapest for its size. That is
// often a buffer which has yet to be filled.
bool Engine::evict_waiting_input() {
  if (yields_left_ == 0) return false;
  std::vector<std::pair<Value*, int>> locks;  // Each with its waiter's number.
  int waiters = 0;
  for (const auto inputs : waiting_inputs_) {
    for (Value* value : inputs) locks.emplace_back(value, waiters);
    ++waiters;
  }
  for (const Agenda& agenda : agendas_) {
    for (const Replay& replay : agenda) {
      if (!replay.locked || &replay == &agenda.back()) continue;  // The last one is running.
      replay.for_each_input([&](Value& input) { locks.emplace_back(&input, waiters); });
      ++waiters;
    }
  }
  Value* victim = nullptr;
  std::pair<int, double> victims_rank;
  for (const auto& [value, waiter] : locks) {
    if (!value->resident || value->pinned || value->producer == nullptr || value->bytes == 0)
      continue;
    const std::pair rank(
        waiter, static_cast<double>(value->producer->cost) / static_cast<double>(value->bytes));
    if (victim != nullptr && rank >= victims_rank) continue;
    const bool only_waits =
        std::ranges::count(locks, value, &std::pair<Value*, int>::first) == value->locks;
    if (!only_waits || (value->live && !backend_.may_evict(*value))) continue;
    victim = value;
    victims_rank = rank;
  }
  if (victim == nullptr) return false;
  --yields_left_;
  return try_evict(*victim);
}

bool Engine::evict_for_its_place(Value& value) {
  return !value.resident || (can_move(value) && try_evict(value));
}

bool Engine::can_move(const Value& value) const {
  return (value.resident || is_arriving(value)) && value.locks == 0 && !value.pinned &&
         (value.producer != nullptr || (value.offloadable && link_.is_open())) && value.bytes > 0 &&
         (!value.live || backend_.may_evict(value));
}

bool Engine::can_evict(const Value& value) const {
  return value.pool_index != Value::kNowhere ||
         (value.is_candidate && (value.stored || has_room_to_store(value)));
}

Bytes Engine::evictable_bytes() const {
  Bytes bytes = pool_bytes_;
  for (const Value* value : arriving_) bytes += value->locks == 0 ? value->bytes : 0;
  if (candidate_bytes_ <= link_.capacity - stored_bytes_) return bytes + candidate_bytes_;
  for (const Value* constant : evictable_constants()) bytes += constant->bytes;
  return bytes;
}

bool Engine::try_evict(Value& value) {
  if (value.live && !backend_.may_evict(value)) {
    value.pinned = true;
    update_pool(value);
    return false;
  }
  if (value.producer == nullptr) store(value);
  await_store(value);
  if (value.producer == nullptr && !value.stored) return false;
  if (value.offloadable) steps_since_a_constant_left_ = 0;
  free(value);
  ++counters_.evictions;
  return true;
}

void Engine::free(Value& value) {
  DTR_REQUIRE(value.transfer == Value::Transfer::kNone);
  set_resident(value, false);
  backend_.free(value);
  counters_.needless_wait += std::exchange(value.replays_wait, std::nullopt).value_or(0);
}

// One that is still being stored stays evictable instead, as freeing it would have to wait.
void Engine::free_dead(Value& value) {
  const bool could_come_back = value.producer != nullptr || value.stored;
  if (!(value.resident || is_arriving(value)) || !could_come_back || policy_->keeps(value)) return;
  if (is_arriving(value)) return cancel_fetch(value);
  if (is_being_stored(value)) return;
  await_store(value);
  if (value.producer != nullptr || value.stored) free(value);
}

void Engine::lock(Value& value) {
  ++value.locks;
  update_pool(value);
}

void Engine::unlock(Value& value) {
  DTR_REQUIRE(value.locks > 0);
  --value.locks;
  settle(value);
  update_pool(value);
  collect(value);
  drain_garbage();
}

void Engine::set_resident(Value& value, bool resident) {
  if (value.resident == resident) return;
  value.resident = resident;
  resident_bytes_ += resident ? value.bytes : -value.bytes;
  if (resident) backend_.on_resident(value);
  update_pool(value);
  update_wanted(value);
  policy_->on_changed(value);
}

void Engine::update_pool(Value& value) {
  if (value.offloadable) return update_candidates(value);
  const bool evictable = value.resident && value.locks == 0 && !value.pinned &&
                         value.producer != nullptr && value.bytes > 0 &&
                         (value.pending == 0 || pending_exposed_);
  if (evictable == (value.pool_index != Value::kNowhere)) return;
  pool_bytes_ += evictable ? value.bytes : -value.bytes;
  if (evictable) {
    value.pool_index = pool_.size();
    pool_.push_back(&value);
  } else {
    pool_[value.pool_index] = pool_.back();
    pool_.back()->pool_index = value.pool_index;
    pool_.pop_back();
    value.pool_index = Value::kNowhere;
  }
  policy_->on_evictable(value, evictable);
}

void Engine::update_wanted(Value& value) {
  const auto is_stale = [](const Value& v) {
    return v.wanted != (v.needs_replay() && v.producer != nullptr && (v.live || v.demand > 0));
  };
  if (!is_stale(value)) return;
  changed_.push_back(&value);
  while (!changed_.empty()) {
    Value& changed = *changed_.back();
    changed_.pop_back();
    if (!is_stale(changed)) continue;
    changed.wanted = !changed.wanted;
    policy_->on_changed(changed);
    const int step = changed.wanted ? 1 : -1;
    Operator& op = *changed.producer;
    op.wanted_outputs += step;
    if (op.wanted_outputs != (changed.wanted ? 1 : 0)) continue;
    for (const Operator::Input& input : op.inputs) {
      input.value->demand += step;
      if (input.value->resident) {
        settle(*input.value);
      } else {
        changed_.push_back(input.value);
      }
    }
  }
}

void Engine::settle(Value& value) {
  const bool needed = value.live || value.locks > 0 || value.pending > 0 || value.demand > 0;
  if (!needed) free_dead(value);
}

}  // namespace dtr::engine
