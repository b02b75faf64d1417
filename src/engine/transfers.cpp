// The part of Engine that offloads.
//
// Note [Transfers]
// A value that is stored has a copy off the device. Evicting it then loses nothing, and it comes
// back by a fetch, with no need of its ancestors. That works for a constant too:
//
//     store(w)      # Begins a copy. The step goes on, and may read w.
//     evict(w)      # Waits for that copy if need be, and frees the buffer.
//     prefetch(w)   # Takes a buffer and begins to fill it. w is not resident yet.
//     x @ w         # Waits for the fetch. The copy stays good until w is written.
//
// Decisions never ask whether a real transfer has ended. They go by a model of the link on the
// engine's own clock, so that a simulation makes the same ones.
#include <algorithm>
#include <limits>

#include "engine/contract.h"
#include "engine/engine.h"

namespace dtr::engine {

void Engine::set_link(const Link& link) {
  const bool was_open = std::exchange(link_, link).is_open();
  if (was_open == link.is_open()) return;
  for (Value* value : values_) update_pool(*value);
}

bool Engine::has_room_to_store(const Value& value) const {
  return link_.is_open() && value.bytes <= link_.capacity - stored_bytes_;
}

double Engine::cost_of_offloading(const Value& value) const {
  if (!value.stored && !has_room_to_store(value)) return std::numeric_limits<double>::infinity();
  return static_cast<double>(link_.time(value.bytes) * (value.stored ? 1 : 2));
}

Nanos Engine::fetches_to_replay(const Operator& op) const {
  if (!are_constants_leaving()) return 0;
  Nanos time = 0;
  for (const Operator::Input& input : op.inputs) {
    if (input.value->offloadable) time += link_.time(input.value->bytes);
  }
  return time;
}

// The policy's victim is dropped or stored, or else a constant goes: whichever costs least by byte.
Value& Engine::weigh_offloading(Value& victim) {
  if (victim.stored) return victim;
  const double dropping = policy_->cost_of_dropping(victim);
  const double offloading = cost_of_offloading(victim);
  if (Value* constant = choose_constant(Urgency::kForRoom)) {
    const double ratio = static_cast<double>(victim.bytes) / static_cast<double>(constant->bytes);
    // A value that has come back once is likely to be wanted yet again, and a constant to stay
    // away.
    const double times = victim.producer->replays + 1;
    if (cost_of_offloading(*constant) * ratio <= times * times * std::min(dropping, offloading)) {
      return *constant;
    }
  }
  // Nothing hides this store, and what dropping adds beyond the victim's own operator is a guess,
  // often far too high. So offloading must win clearly.
  constexpr double kMarginOverOperator = 2;
  constexpr double kMarginOverGuess = 16;
  if (kMarginOverOperator * offloading < static_cast<double>(victim.producer->cost) ||
      kMarginOverGuess * offloading < dropping) {
    store(victim);
  }
  return victim;
}

void Engine::store(Value& value) {
  // A running kernel may be writing one that is locked.
  if (value.stored || !value.resident || !has_room_to_store(value) || !can_move(value)) return;
  if (!backend_.begin_store(value)) {
    link_.capacity = stored_bytes_;
    return;
  }
  value.stored = true;
  value.transfer = Value::Transfer::kStore;
  value.transfer_end = outward_.enqueue(now(), link_.time(value.bytes));
  stored_bytes_ += value.bytes;
  counters_.offloaded_bytes += value.bytes;
}

void Engine::await_store(Value& value) {
  if (value.transfer != Value::Transfer::kStore) return;
  await_transfer(value);
  if (backend_.end_store(value)) return;
  forget_copy(value);
  counters_.offloaded_bytes -= value.bytes;
  link_.capacity = std::min(link_.capacity, stored_bytes_);
}

void Engine::await_transfer(Value& value) {
  counters_.transfer_wait += std::max<Nanos>(value.transfer_end - now(), 0);
  if (std::exchange(value.transfer, Value::Transfer::kNone) != Value::Transfer::kFetch) return;
  std::erase(arriving_, &value);
  resident_bytes_ -= value.bytes;
}

// As the value is not needed yet, only what the policy offers makes way, and for a constant that is
// read soon, those that are read later.
bool Engine::prefetch(Value& value) {
  if (!is_away(value)) return true;
  while (!fits(value.bytes)) {
    Value* victim = policy_->offer();
    if (victim == nullptr && is_read_soon(value)) victim = choose_constant(Urgency::kAhead);
    if (victim == nullptr) return false;
    try_evict(*victim);
  }
  if (!backend_.try_to_begin_fetch(value)) return false;
  note_fetch_begun(value);
  return true;
}

void Engine::note_fetch_begun(Value& value) {
  value.transfer = Value::Transfer::kFetch;
  value.transfer_end = inward_.enqueue(now(), link_.time(value.bytes));
  resident_bytes_ += value.bytes;
  arriving_.push_back(&value);
  ++counters_.fetches;
}

void Engine::end_fetch(Value& value) {
  const Nanos waited = counters_.transfer_wait;
  await_transfer(value);
  if (scheduled_replays_ > 0) value.replays_wait = counters_.transfer_wait - waited;
  try {
    backend_.end_fetch(value);
  } catch (...) {
    backend_.free(value);
    // A constant has nothing but its copy, so each use of it fails again.
    if (value.producer != nullptr) discard_copy(value);
    throw;
  }
  set_resident(value, true);
}

void Engine::await_fetch(Value& value) {
  try {
    if (is_arriving(value)) end_fetch(value);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

// Fetches those that are offloaded. REQUIRES: all are locked.
void Engine::fetch_all(std::span<Value* const> values) {
  for (Value* value : values) {
    if (!is_away(*value)) continue;
    backend_.begin_fetch(*value);
    note_fetch_begun(*value);
  }
  for (Value* value : values) {
    if (value->transfer == Value::Transfer::kFetch) end_fetch(*value);
  }
}

void Engine::cancel_fetch(Value& value) {
  await_transfer(value);
  backend_.abandon_fetch(value);
  backend_.free(value);
}

bool Engine::cancel_a_fetch(bool even_if_planned) {
  const auto found =
      std::ranges::find_if(arriving_.rbegin(), arriving_.rend(), [&](const Value* value) {
        return value->locks == 0 &&
               (even_if_planned || !(policy_->keeps(*value) || is_read_soon(*value)));
      });
  if (found == arriving_.rend()) return false;
  cancel_fetch(**found);
  return true;
}

void Engine::forget_copy(Value& value) {
  value.stored = false;
  stored_bytes_ -= value.bytes;
  update_wanted(value);
}

void Engine::discard_copy(Value& value) {
  await_store(value);
  if (!value.stored) return;
  backend_.discard_copy(value);
  forget_copy(value);
}

void Engine::stop_being_offloadable(Value& value) {
  if (!std::exchange(value.offloadable, false)) return;
  offloadable_bytes_ -= value.bytes;
  value.was_written = false;
  update_candidates(value);
}

}  // namespace dtr::engine
