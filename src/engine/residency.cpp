#include "engine/residency.h"

#include <algorithm>
#include <utility>

namespace dtr::engine {

void Residency::add(Value& value) {
  if (value.producer != nullptr) recomputable_bytes_ += value.bytes;
  if (value.is_offloadable()) offloadable_bytes_ += value.bytes;
  if (value.is_stored()) stored_bytes_ += value.bytes;
  if (value.is_resident()) {
    resident_bytes_ += value.bytes;
    on_residency_changed(value);
  }
  context_.policy->on_created(value);
  update_wanted(value);
}

void Residency::set_place(Value& value, Place place) {
  const ValueState before = value;
  value.move_to(place);
  const auto change = [&](bool now, bool then) {
    return now == then ? 0 : now ? value.bytes : -value.bytes;
  };
  resident_bytes_ += change(value.has_buffer(), before.has_buffer());
  const Bytes stored = change(value.is_stored(), before.is_stored());
  stored_bytes_ += stored;
  if (value.offloading.rank) constants_.on_copy_changed(stored);
  if (before.is_fetching()) std::erase(arriving_, &value);
  if (value.is_fetching()) arriving_.push_back(&value);
  value.is_resident() != before.is_resident() ? on_residency_changed(value) : update_wanted(value);
}

void Residency::on_residency_changed(Value& value) {
  if (value.is_resident()) context_.memory->on_new_buffer(value);
  refile(value);
  update_wanted(value);
  context_.policy->on_changed(value);
}

void Residency::take_buffer(Value& value) {
  if (value.is_resident())
    set_place(value, value.is_stored() ? Place::kOffloaded : Place::kEvicted);
}

void Residency::free(Value& value) {
  take_buffer(value);
  context_.memory->free(value);
  context_.counters.needless_wait +=
      std::exchange(value.offloading.replays_wait, std::nullopt).value_or(0);
}

void Residency::discard_copy(Value& value) {
  DTR_REQUIRE(!value.is_in_transfer());
  if (!value.is_stored()) return;
  context_.carrier->discard_copy(value);
  set_place(value, value.is_resident() ? Place::kResident : Place::kEvicted);
}

void Residency::make_external(Value& value) {
  discard_copy(value);
  // So that it stops being evictable while it still has its bytes. A dead one is locked.
  if (value.is_live()) anchor(value);
  if (value.is_offloadable()) offloadable_bytes_ -= value.bytes;
  if (value.producer != nullptr && value.is_live()) recomputable_bytes_ -= value.bytes;
  resident_bytes_ -= std::exchange(value.bytes, 0);
  value.become_external();
  graph_.detach_from_producer(value);
  collect_garbage();
}

void Residency::lock(Value& value) {
  ++value.locks;
  refile(value);
}

void Residency::unlock(Value& value) {
  DTR_REQUIRE(value.locks > 0);
  --value.locks;
  settle(value);
  refile(value);
  collect(value);
}

void Residency::unlock(std::span<Value* const> values) {
  for (Value* value : values) unlock(*value);
}

void Residency::anchor(Value& value) {
  value.anchor();
  refile(value);
}

void Residency::mark_dead(Value& value) {
  if (value.producer != nullptr) recomputable_bytes_ -= value.bytes;
  value.release();
  refile(value);
  update_wanted(value);
}

void Residency::refile(Value& value) {
  const bool is_idle = value.is_resident() && value.locks == 0 && !value.is_anchored() &&
                       value.bytes > 0 && (value.pending == 0 || are_pending_evictable);
  if (value.is_offloadable()) return constants_.set_idle(value, is_idle && context_.link.is_open());
  const bool evictable = is_idle && value.producer != nullptr;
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
  context_.policy->on_evictable(value, evictable);
}

// A change spreads to the inputs of the value's producer, and from evicted ones on to theirs.
void Residency::update_wanted(Value& value) {
  const auto is_stale = [](const Value& v) {
    return v.wanted != (v.needs_replay() && v.producer != nullptr && (v.is_live() || v.demand > 0));
  };
  if (!is_stale(value)) return;
  changed_.push_back(&value);
  while (!changed_.empty()) {
    Value& changed = *changed_.back();
    changed_.pop_back();
    if (!is_stale(changed)) continue;
    changed.wanted = !changed.wanted;
    context_.policy->on_changed(changed);
    const int step = changed.wanted ? 1 : -1;
    Operator& op = *changed.producer;
    op.wanted_outputs += step;
    if (op.wanted_outputs != (changed.wanted ? 1 : 0)) continue;
    for (const Operator::Input& input : op.inputs) {
      input.value->demand += step;
      if (input.value->is_resident()) {
        settle(*input.value);
      } else {
        changed_.push_back(input.value);
      }
    }
  }
}

void Residency::settle(Value& value) {
  const bool needed = value.is_live() || value.locks > 0 || value.pending > 0 || value.demand > 0;
  if (!needed) free_dead(value);
}

void Residency::free_dead(Value& value) {
  const bool could_come_back = value.producer != nullptr || value.is_stored();
  if (!value.has_buffer() || !could_come_back || context_.policy->retains(value)) return;
  // Freeing it would have to wait for its store, so it stays evictable instead.
  if (value.is_storing() && context_.is_in_transit(value)) return;
  value.is_in_transfer() ? dead_in_transfer.push_back(value.handle()) : free(value);
}

void Residency::collect(Value& value) {
  remove_if_unread(value);
  collect_garbage();
}

void Residency::collect_garbage() {
  graph_.remove_garbage([&](Value& input) { remove_if_unread(input); });
}

void Residency::remove_if_unread(Value& value) {
  if (value.is_live() || value.locks > 0 || value.waiting_calls > 0 || !value.consumers.empty())
    return;
  if (value.is_in_transfer()) return dead_in_transfer.push_back(value.handle());
  discard_copy(value);
  if (value.is_resident() && !value.is_external()) free(value);
  if (value.is_offloadable()) offloadable_bytes_ -= value.bytes;
  context_.policy->on_destroyed(value);
  graph_.remove(value);
}

bool Residency::can_evict(const Value& value) const {
  return value.pool_index != Value::kNowhere ||
         (value.offloading.rank && (value.is_stored() || value.bytes <= storage_room()));
}

bool Residency::can_move(const Value& value) const {
  const bool could_come_back =
      value.producer != nullptr || (value.is_offloadable() && context_.link.is_open());
  return value.has_buffer() && value.locks == 0 && !value.is_anchored() && could_come_back &&
         value.bytes > 0 && (!value.is_live() || context_.memory->may_evict(value));
}

Bytes Residency::evictable_bytes() const {
  Bytes bytes = pool_bytes_ + constants_.evictable_bytes(storage_room());
  for (const Value* value : arriving_) bytes += value->locks == 0 ? value->bytes : 0;
  return bytes;
}

}  // namespace dtr::engine
