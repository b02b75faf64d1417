#include "engine/evictor.h"

#include <algorithm>
#include <chrono>
#include <ranges>
#include <utility>

namespace dtr::engine {

using Urgency = IdleConstants::Urgency;

bool Evictor::make_room(Bytes bytes) {
  while (!context_.fits(bytes)) {
    if (!evict_one()) return false;
  }
  return true;
}

bool Evictor::evict_one() {
  if (transfers_.free_dead_values()) return true;
  const std::uint64_t interferences = context_.interferences;
  while (context_.interferences == interferences) {
    if (cancel_a_fetch(/*even_if_planned=*/false)) break;
    Value* victim = choose_victim();
    if (victim == nullptr) {
      make_pending_evictable();
      victim = choose_victim();
    }
    if (victim == nullptr) {
      return cancel_a_fetch(/*even_if_planned=*/true) || evict_waiting_input() ||
             context_.interferences != interferences;
    }
    if (try_evict(*victim)) break;
  }
  return true;
}

bool Evictor::try_evict(Value& value) {
  if (value.is_live() && !context_.memory->may_evict(value)) {
    residency_.anchor(value);
    return false;
  }
  if (value.producer == nullptr) transfers_.store(value);
  if (!transfers_.await_store(value)) return false;
  if (value.producer == nullptr && !value.is_stored()) return false;
  if (value.is_offloadable()) constants_.on_constant_left();
  residency_.free(value);
  ++context_.counters.evictions;
  return true;
}

Value* Evictor::choose_victim() {
  if (Value* offered = context_.policy->offer()) return offered;
  if (residency_.evictable().empty())
    return constants_.choose(Urgency::kLastResort, residency_.storage_room());
  const auto start = std::chrono::steady_clock::now();
  Value& victim = context_.policy->choose_victim();
  DTR_REQUIRE(victim.pool_index != Value::kNowhere);
  context_.counters.search_time +=
      std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  return context_.link.is_open() ? &weigh_offloading(victim) : &victim;
}

// The policy's victim is dropped or stored, or else a constant goes: whichever costs least by byte.
Value& Evictor::weigh_offloading(Value& victim) {
  if (victim.is_stored()) return victim;
  const double dropping = context_.policy->cost_of_dropping(victim);
  const double offloading = transfers_.cost_of_offloading(victim);
  if (Value* constant = constants_.choose(Urgency::kForRoom, residency_.storage_room())) {
    const double ratio = static_cast<double>(victim.bytes) / static_cast<double>(constant->bytes);
    // A result that has been replayed before is likely to be wanted yet again.
    const double times = victim.producer->replays + 1;
    if (transfers_.cost_of_offloading(*constant) * ratio <=
        times * times * std::min(dropping, offloading)) {
      return *constant;
    }
  }
  // No computation overlaps this store, and the estimated cost of replaying the victim's ancestors
  // is often far too high. So offloading must win clearly. But where the room holds only a few such
  // values, those ancestors will be gone too, and the estimate is no longer too high.
  constexpr double kMarginOverOperator = 2;
  constexpr double kMarginOverGuess = 16;
  const double fitting = static_cast<double>(residency_.room()) / static_cast<double>(victim.bytes);
  const double margin = std::clamp(fitting / kMarginOverGuess, 1.0, kMarginOverGuess);
  if (kMarginOverOperator * offloading < static_cast<double>(victim.producer->cost) ||
      margin * offloading < dropping) {
    transfers_.store(victim);
  }
  return victim;
}

// Takes the latest fetch that is ahead of need.
bool Evictor::cancel_a_fetch(bool even_if_planned) {
  for (Value* value : std::views::reverse(residency_.arriving())) {
    if (value->locks > 0) continue;
    if (even_if_planned || !(context_.policy->retains(*value) || constants_.is_read_soon(*value))) {
      static_cast<void>(transfers_.cancel_fetch(*value));
      return true;
    }
  }
  return false;
}

void Evictor::make_pending_evictable() {
  if (agendas_.scheduled_replays == 0 || std::exchange(residency_.are_pending_evictable, true))
    return;
  for (const Agenda& agenda : agendas_.running) {
    for (const Replay& replay : agenda) {
      replay.for_each_input([&](Value& input) { residency_.refile(input); });
    }
  }
}

// The last resort takes an input from a call or replay that still waits for another input. It takes
// from the waiter that will run last, and of its inputs the one that is cheapest for its size.
bool Evictor::evict_waiting_input() {
  if (agendas_.yields_left == 0) return false;
  std::vector<std::pair<Value*, int>> locks;  // Each with its waiter's number.
  int waiters = 0;
  for (const auto inputs : agendas_.waiting_calls) {
    for (Value* value : inputs) locks.emplace_back(value, waiters);
    ++waiters;
  }
  for (const Agenda& agenda : agendas_.running) {
    for (const Replay& replay : agenda) {
      if (!replay.has_locked_inputs || &replay == &agenda.back())
        continue;  // The last one is running.
      replay.for_each_input([&](Value& input) { locks.emplace_back(&input, waiters); });
      ++waiters;
    }
  }
  Value* victim = nullptr;
  std::pair<int, double> victims_rank;
  for (const auto& [value, waiter] : locks) {
    if (!value->is_resident() || value->is_anchored() || value->producer == nullptr ||
        value->bytes == 0)
      continue;
    const std::pair rank(
        waiter, static_cast<double>(value->producer->cost) / static_cast<double>(value->bytes));
    if (victim != nullptr && rank >= victims_rank) continue;
    const bool only_waits =
        std::ranges::count(locks, value, &std::pair<Value*, int>::first) == value->locks;
    if (!only_waits || (value->is_live() && !context_.memory->may_evict(*value))) continue;
    victim = value;
    victims_rank = rank;
  }
  if (victim == nullptr) return false;
  --agendas_.yields_left;
  return try_evict(*victim);
}

}  // namespace dtr::engine
