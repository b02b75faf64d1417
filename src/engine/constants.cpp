// The part of Engine that chooses which offloadable constants leave, and moves them ahead of need
// where no plan does. See Note [The order of reads].
#include <algorithm>
#include <ranges>

#include "engine/engine.h"

namespace dtr::engine {
namespace {

// Constants that are not expected again rank above all that are, by the run that last used them.
constexpr std::uint64_t kUnexpected = std::uint64_t{1} << 62;
// The constants that are read next may take this part of the room, so that they arrive in time.
constexpr Bytes kPartsAhead = 8;

}  // namespace

void Engine::update_candidates(Value& value) {
  const bool is_candidate = value.offloadable && link_.is_open() && value.resident &&
                            value.locks == 0 && !value.pinned && value.bytes > 0 &&
                            (value.pending == 0 || pending_exposed_);
  if (is_candidate == std::exchange(value.is_candidate, is_candidate)) return;
  candidate_bytes_ += is_candidate ? value.bytes : -value.bytes;
  if (!is_candidate) {
    candidates_.erase({value.rank, value.id});
    return;
  }
  file_candidate(value);
  if (!value.stored && value.rank < kUnexpected && are_constants_leaving()) {
    unstored_.push_back({value.id, value.slot, value.bytes});
  }
  policy_->on_offloadable(value);
}

void Engine::file_candidate(Value& value) {
  value.rank = reads_.next_read(value.id).value_or(kUnexpected + value.last_run);
  candidates_.emplace(std::pair(value.rank, value.id), &value);
}

void Engine::refile_candidates() {
  for (const auto& [rank, value] : std::exchange(candidates_, {})) file_candidate(*value);
  horizon_ = fetched_until_ = 0;
}

std::vector<Value*> Engine::evictable_constants() const {
  std::vector<Value*> values;
  for (const auto& [rank, value] : candidates_) {
    if (can_evict(*value)) values.push_back(value);
  }
  return values;
}

bool Engine::is_read_soon(const Value& value) const {
  return value.offloadable && reads_.next_read(value.id).value_or(horizon_) < horizon_;
}

// The one that is needed last. Of those that are not expected, that is the one that was used last,
// as steps go through their weights in order. But a few runs in a row often read the same one, as
// in a layer's backward pass or an optimizer's update.
Value* Engine::choose_constant(Urgency urgency) {
  constexpr std::uint64_t kRecentRuns = 16;
  constexpr int kMostPassed = 256;
  // Their reads have been left out.
  while (!candidates_.empty() && candidates_.begin()->first.first < reads_.now()) {
    file_candidate(*candidates_.extract(candidates_.begin()).mapped());
  }
  const auto recent =
      candidates_.lower_bound({kUnexpected + runs_ - std::min(runs_, kRecentRuns), 0});
  Value* soonest_stored = nullptr;  // Evicting one that is being stored would wait for that.
  Value* near = nullptr;
  int passed = 0;
  for (auto entry = std::reverse_iterator(recent); entry != candidates_.rend(); ++entry) {
    Value* value = entry->second;
    if (!can_evict(*value) || (urgency == Urgency::kAhead && value->waiting_calls > 0)) continue;
    if (value->rank < horizon_) {
      near = value;
      break;
    }
    if (!is_being_stored(*value)) return value;
    if (soonest_stored == nullptr || value->transfer_end < soonest_stored->transfer_end) {
      soonest_stored = value;
    }
    if (++passed == kMostPassed) break;
  }
  if (urgency == Urgency::kAhead) return nullptr;
  if (soonest_stored != nullptr) return soonest_stored;
  const auto can_go = [&](const auto& entry) { return can_evict(*entry.second); };
  const auto just_used = std::find_if(recent, candidates_.end(), can_go);
  if (just_used != candidates_.end()) return just_used->second;
  return urgency == Urgency::kLastResort ? near : nullptr;
}

void Engine::transfer_ahead() {
  const bool is_planned = policy_->plans_transfers();
  // Without a limit, nothing says how much room there is.
  const bool can_look_ahead = link_.is_open() && limit_ != kNoLimit && reads_.size() > 0;
  if (is_planned || !can_look_ahead) unstored_.clear();
  if (!can_look_ahead) {
    horizon_ = 0;
    return;
  }
  const Bytes untracked = std::max<Bytes>(backend_.bytes_in_use() - resident_bytes_, 0);
  horizon_ = reads_.end_of_next(std::max<Bytes>(limit_ - untracked, 0) / kPartsAhead);
  store_ahead();
  if (fetched_until_ < reads_.now() || fetched_until_ > horizon_) fetched_until_ = reads_.now();
  for (; fetched_until_ < horizon_; ++fetched_until_) {
    Value* value = find(reads_.at(fetched_until_));
    if (value == nullptr || !value->live || !is_away(*value)) continue;
    // A plan fetches what it has sent away, but takes the rest to be in memory.
    if ((!is_planned || policy_->keeps(*value)) && !prefetch(*value)) return;
  }
}

// A copy that turns out to be needless must not take the room of one that is needed.
void Engine::store_ahead() {
  const bool has_room = offloadable_bytes_ <= link_.capacity;
  for (const ReadOrder::Read& read : unstored_) {
    Value* value = find(read);
    if (has_room && value != nullptr && value->is_candidate && value->rank >= horizon_)
      store(*value);
  }
  unstored_.clear();
}

Value* Engine::find(const ReadOrder::Read& read) const {
  Value* value = value_in_slot(read.slot);
  return value != nullptr && value->id == read.id ? value : nullptr;
}

}  // namespace dtr::engine
