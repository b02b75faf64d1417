#include "engine/planner/recorder.h"

#include <algorithm>
#include <utility>

namespace dtr::engine::planner {
namespace {

constexpr std::size_t kMaxIds = 16 * std::size_t{Recorder::kMaxMoments};

// Null if the list, which is sorted by id, has no such entry.
auto* find_by_id(auto& entries, ValueId id) {
  const auto found =
      std::ranges::lower_bound(entries, id, {}, [](const auto& entry) { return entry.id; });
  return found != entries.end() && found->id == id ? &*found : nullptr;
}

}  // namespace

void Recorder::start(std::span<Value* const> values, Bytes untracked, Bytes limit) {
  recording_ = values.size() < kMaxIds;
  step_.moments.clear();
  step_.inputs.clear();
  step_.outputs.clear();
  step_.items.clear();
  step_.offloadables.clear();
  step_.writes.clear();
  step_.backward_starts.clear();
  step_.reads_older_values = false;
  items_by_id_.clear();
  fixed_from_.clear();
  last_read_.clear();
  older_.clear();
  hash_ = 0;
  made_ = 0;
  untracked_ = untracked_peak_ = untracked;
  if (!recording_) return;
  for (const Value* value : values) {
    if (value->is_external()) continue;
    const bool evictable = value->producer != nullptr && !value->is_anchored();
    if (value->is_live() || (!evictable && value->is_resident())) {
      older_.push_back(
          {value->id, value->bytes, evictable, value->is_offloadable() && value->is_live()});
    }
  }
  std::ranges::sort(older_, {}, &Older::id);
  if (limit != kNoLimit) fix_small_constants(limit);
  for (Older& older : older_) {
    if (!older.offloadable) continue;
    mix(older.bytes);
    older.item = add_constant(older.bytes);
    step_.offloadables.push_back({.item = older.item, .is_older = true});
  }
}

// Plans leave small constants in memory, if all of them take little. Batches are among those, and
// their number and sizes would make every step a stranger.
void Recorder::fix_small_constants(Bytes limit) {
  constexpr Bytes kPartsForEach = 8192;
  constexpr Bytes kPartsForAll = 32;
  const auto is_small = [&](const Older& older) {
    return older.offloadable && older.bytes < limit / kPartsForEach;
  };
  Bytes total = 0;
  for (const Older& older : older_) total += is_small(older) ? older.bytes : 0;
  if (total > limit / kPartsForAll) return;
  for (Older& older : older_) older.offloadable = older.offloadable && !is_small(older);
}

Progress Recorder::progress(std::string_view next) const {
  return {step_.size(), step_.moments.empty() ? hash_ : step_.moments.back().hash, made_,
          step_.moments.empty() ? untracked_ : step_.first_untracked, next};
}

void Recorder::on_event(const Event& event) {
  if (!recording_) return;
  switch (event.kind) {
    case Event::Kind::kCall:
      return add_call(event);
    case Event::Kind::kConstant:
      mix(static_cast<std::uint64_t>(event.kind));
      name_item(event.value, add_constant(event.bytes));
      if (event.placement != Placement::kFixed) {
        step_.offloadables.push_back({.item = static_cast<Index>(step_.items.size()) - 1,
                                      .is_older = step_.moments.empty(),
                                      .from = step_.size()});
      }
      return;
    case Event::Kind::kRelease:
      return release(event.value);
    case Event::Kind::kAnchor:
    case Event::Kind::kKeep:
    case Event::Kind::kHandOver:
      return take_out(event);
    case Event::Kind::kUntracked:
      untracked_ = event.bytes;
      for (const Bytes peak : event.peaks) untracked_peak_ = std::max(untracked_peak_, peak);
      return;
    case Event::Kind::kBackward:
      return step_.backward_starts.push_back(step_.size());
    case Event::Kind::kEvict:
    case Event::Kind::kStep:
      return;
  }
}

const Step* Recorder::finish() {
  if (!recording_ || step_.moments.empty()) return nullptr;
  add_moment({}, {});
  recording_ = false;
  if (step_.reads_older_values) {
    for (Index item = 0; item < std::ssize(step_.items); ++item) {
      const Item& info = step_.items[item];
      if (info.released_at == kNever && info.producer != kNone) step_.inputs.push_back(item);
    }
    step_.moments.back().end_input = static_cast<Index>(step_.inputs.size());
  }
  add_fixed_values();
  return &step_;
}

Index Recorder::find(ValueId id) const {
  if (id - first_id_ < items_by_id_.size()) return items_by_id_[id - first_id_];
  const Older* older = find_by_id(older_, id);
  return older != nullptr ? older->item : kNone;
}

void Recorder::add_moment(std::string_view name, std::span<const ValueId> inputs) {
  if (step_.moments.empty()) {
    step_.first_untracked = untracked_;
    step_.first_hash = hash_;
  }
  mix(std::hash<std::string_view>()(name));
  const auto first_input = static_cast<Index>(step_.inputs.size());
  for (const ValueId id : inputs) {
    if (const Index item = find(id); item != kNone) {
      mix(item);
      if (std::exchange(last_read_[item], step_.size()) != step_.size())
        step_.inputs.push_back(item);
    } else if (Older* older = find_by_id(older_, id)) {
      older->read = true;
      step_.reads_older_values |= older->evictable;
    }
  }
  const auto outputs = static_cast<Index>(step_.outputs.size());
  step_.moments.push_back({.name = name,
                           .hash = hash_,
                           .made = made_,
                           .fixed = untracked_,
                           .fixed_peak = std::max(untracked_peak_, untracked_),
                           .first_input = first_input,
                           .end_input = static_cast<Index>(step_.inputs.size()),
                           .first_output = outputs,
                           .end_output = outputs});
  untracked_peak_ = 0;
  if (step_.size() > kMaxMoments || step_.inputs.size() > kMaxIds) recording_ = false;
}

void Recorder::add_call(const Event& event) {
  const Index now = step_.size();
  add_moment(event.call.name, event.inputs);
  Moment& moment = step_.moments.back();
  moment.cost = event.call.cost;
  moment.replay_scratch = event.call.replay_scratch;
  moment.rows = event.call.rows;
  if (moment.rows.whole_input >= 0 && moment.rows.whole_input < std::ssize(event.inputs))
    moment.whole_item = find(event.inputs[moment.rows.whole_input]);
  for (const Result& result : event.results) {
    Item item{.bytes = result.bytes, .producer = now};
    if (result.overwrites < 0) {
      moment.allocates += result.bytes;
    } else {
      const ValueId old = event.inputs[result.overwrites];
      release(old);
      moment.replay_scratch += result.bytes;
      if (const Index index = find(old); index != kNone) {
        step_.items[index].lost_at = std::min(step_.items[index].lost_at, now);
        if (std::ranges::count(event.inputs, old) == 1) item.overwrites = index;
      }
    }
    mix(result.overwrites);
    made_ += result.bytes;
    name_item(result.id, step_.outputs.emplace_back(add_item(item)));
  }
  for (const ValueId id : event.written) {
    if (const Index item = find(id); item != kNone) step_.writes.push_back({now, item});
  }
  if (!event.call.allocations.empty()) {
    moment.allocates = std::max(moment.allocates, event.call.allocations.back());
  }
  if (moment.rows.is_split()) {  // It runs by tiles under any plan.
    moment.allocates =
        moment.rows.result_bytes + moment.rows.narrow_bytes + moment.rows.scratch_bytes;
  }
  moment.end_output = static_cast<Index>(step_.outputs.size());
  moment.hash = hash_;
  moment.made = made_;
}

Index Recorder::add_constant(Bytes bytes) {
  const Index item = add_item({.bytes = bytes, .lost_at = kNone, .fixed_until = kNever});
  fixed_from_[item] = step_.size();
  return item;
}

Index Recorder::add_item(const Item& item) {
  step_.items.push_back(item);
  fixed_from_.push_back(kNever);
  last_read_.push_back(kNone);
  return static_cast<Index>(step_.items.size()) - 1;
}

void Recorder::name_item(ValueId id, Index item) {
  if (items_by_id_.empty()) first_id_ = id;
  if (id - first_id_ >= kMaxIds) recording_ = false;
  if (recording_) {
    items_by_id_.resize(id - first_id_, kNone);
    items_by_id_.push_back(item);
  }
}

void Recorder::take_out(const Event& event) {
  const Index now = step_.size();
  add_moment({}, {&event.value, 1});
  mix(static_cast<std::uint64_t>(event.kind));
  step_.moments.back().hash = hash_;
  const bool pins = event.kind == Event::Kind::kAnchor;
  if (!pins) release(event.value);
  const Index index = find(event.value);
  if (index == kNone) {
    if (Older* older = find_by_id(older_, event.value); older != nullptr && !pins) {
      older->read = false;
      untracked_ += older->bytes;
    }
    return;
  }
  const auto offloadable =
      std::ranges::lower_bound(step_.offloadables, index, {}, &Offloadable::item);
  if (offloadable != step_.offloadables.end() && offloadable->item == index) {
    offloadable->is_taken_out = true;
  }
  Item& item = step_.items[index];
  item.lost_at = std::min(item.lost_at, now);
  if (event.kind != Event::Kind::kHandOver) item.fixed_until = kNever;
  if (pins) {
    fixed_from_[index] = std::min(fixed_from_[index], now + 1);
  } else {
    untracked_ += item.bytes;
  }
}

void Recorder::release(ValueId id) {
  if (const Index index = find(id); index != kNone) {
    Item& item = step_.items[index];
    item.released_at = step_.size();
    if (item.producer != kNone) item.fixed_until = std::min(item.fixed_until, step_.size());
  } else if (Older* older = find_by_id(older_, id)) {
    older->released_at = step_.size();
  }
}

// Adds constants, pinned values and values of earlier steps to the fixed memory.
void Recorder::add_fixed_values() {
  const Index size = step_.size();
  // A constant outlives its release for as long as a result that was computed from it exists.
  gone_at_.clear();
  for (const Item& item : step_.items) gone_at_.push_back(item.released_at);
  for (Index moment = size; moment-- > 0;) {
    Index gone_at = 0;
    for (const Index output : step_.outputs_of(moment)) {
      const Item& item = step_.items[output];
      const bool kept = item.fixed_until == kNever;
      gone_at = std::max(gone_at, kept ? item.released_at : gone_at_[output]);
    }
    for (const Index input : step_.inputs_of(moment)) {
      gone_at_[input] = std::max(gone_at_[input], gone_at);
    }
  }

  changes_.assign(size + 1, 0);
  const auto add = [&](Bytes bytes, Index from, Index until) {
    if (from >= std::min(until, size)) return;
    changes_[from] += bytes;
    changes_[std::min(until, size)] -= bytes;
  };
  for (std::size_t i = 0; i < step_.items.size(); ++i) {
    const Item& item = step_.items[i];
    add(item.bytes, fixed_from_[i], item.producer == kNone ? gone_at_[i] : item.released_at);
  }
  for (Offloadable& constant : step_.offloadables) constant.until = gone_at_[constant.item];
  for (const Older& older : older_) {
    if (older.offloadable || (older.evictable && !step_.reads_older_values)) continue;
    add(older.bytes, 0, older.read ? kNever : older.released_at);
  }
  Bytes level = 0;
  for (Index i = 0; i < size; ++i) {
    step_.moments[i].fixed_peak += level + std::max<Bytes>(changes_[i], 0);
    level += changes_[i];
    step_.moments[i].fixed += level;
  }
}

void Recorder::mix(std::uint64_t word) {
  hash_ = (hash_ ^ (hash_ >> 29) ^ word) * 0x9e3779b97f4a7c15 + 1;
}

}  // namespace dtr::engine::planner
