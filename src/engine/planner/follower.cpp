#include "engine/planner/follower.h"

#include <algorithm>
#include <utility>

#include "engine/contract.h"

namespace dtr::engine::planner {
namespace {

// The action after the last replay or fetch, or the step's end if there is none.
std::size_t end_of_work(const Plan& plan) {
  std::size_t end = 0;
  for (std::size_t action = 0; action < plan.actions.size(); ++action) {
    if (plan.actions[action].position.is_replay()) end = action + 1;
  }
  for (const Plan::Transfer& transfer : plan.transfers) {
    if (transfer.is_fetch) end = std::max<std::size_t>(end, transfer.action + 1);
  }
  const std::size_t last = plan.actions.size() - 1;
  return end == 0 ? last : std::min(end, last);
}

}  // namespace

void Follower::start(Engine& engine, const Step& step, const Plan& plan, const Recorder& recorder) {
  const Index moments = recorder.moments();
  DTR_REQUIRE(!following() && moments < step.size());
  DTR_REQUIRE(moments == 0 || step.moments[moments - 1].hash == recorder.progress({}).hash);
  engine_ = &engine;
  step_ = &step;
  plan_ = &plan;
  next_ = 0;
  created_ = recorder.items();
  offers_.clear();
  first_offer_ = 0;
  stored_leavers_ = queued_transfers_ = begun_transfers_ = 0;
  due_fetches_.clear();
  end_of_work_ = end_of_work(plan);
  track_values(recorder);
  for (const Index item : plan.leaving) {
    items_[item].held = false;
    offers_.push_back(item);
  }
  while (plan.actions[next_].position.moment < moments) finish_moment();
}

void Follower::track_values(const Recorder& recorder) {
  items_.assign(step_->items.size(), {});
  for (Value* value : engine_->values()) {
    const Index item = value->is_external() ? kNone : recorder.find(value->id);
    if (item == kNone) {
      if (value->producer != nullptr && value->is_live())
        items_.push_back({value, step_->reads_older_values});
    } else if (item < std::ssize(step_->items)) {
      numbers_[*value] = item;
      items_[item] = {value, true};
    }
  }
  const auto first_older = static_cast<Index>(step_->items.size());
  std::ranges::sort(std::span(items_).subspan(first_older), {},
                    [](const Tracked& older) { return older.value->id; });
  for (Index item = first_older; item < std::ssize(items_); ++item) {
    numbers_[*items_[item].value] = item;
    offers_.push_back(item);
  }
}

void Follower::stop() {
  plan_ = nullptr;
  for (const Tracked& item : items_) {
    if (item.value != nullptr && item.held) engine_->residency().settle(*item.value);
  }
  items_.clear();
}

bool Follower::expects(std::string_view name) const {
  return step_->moments[plan_->actions[next_].position.moment].name == name;
}

void Follower::prepare(std::string_view name, bool with_replays) {
  if (!expects(name)) return;
  while (begin_transfers() && with_replays && following() &&
         plan_->actions[next_].position.is_replay()) {
    Operator* op = nullptr;
    for (const Index item : step_->outputs_of(plan_->actions[next_].position.op)) {
      const Value* value = items_[item].value;
      if (value != nullptr && value->producer != nullptr) op = value->producer;
    }
    begin_run();
    if (op != nullptr && op->wanted_outputs > 0 && !engine_->rerun(*op)) return;
    end_run();
  }
}

std::optional<Way> Follower::way(std::string_view name) const {
  if (!expects(name)) return std::nullopt;
  return plan_->ways.empty() ? Way::kWhole : plan_->ways[plan_->actions[next_].position.moment];
}

void Follower::queue_transfers() {
  for (; queued_transfers_ < plan_->transfers.size(); ++queued_transfers_) {
    const Plan::Transfer& transfer = plan_->transfers[queued_transfers_];
    if (std::cmp_greater(transfer.action, next_)) break;
    if (transfer.is_fetch) items_[transfer.item].held = true;
  }
}

// A fetch allocates, which only a call's preparation may do. So some begin later than planned.
// False if others have used the engine meanwhile, as for Engine::rerun.
bool Follower::begin_transfers() {
  // The plan counts on copies that only an earlier step under it would have made.
  for (; stored_leavers_ < plan_->leaving.size(); ++stored_leavers_) {
    const auto [value, held] = items_[plan_->leaving[stored_leavers_]];
    if (value != nullptr && !held) engine_->transfers().store(*value);
  }
  queue_transfers();
  for (; begun_transfers_ < queued_transfers_; ++begun_transfers_) {
    const Plan::Transfer& transfer = plan_->transfers[begun_transfers_];
    if (transfer.is_fetch) {
      due_fetches_.push_back(transfer.item);
    } else if (Value* value = items_[transfer.item].value) {
      engine_->transfers().store(*value);
    }
  }
  // A step may hold a little more than was planned. A fetch then waits for room, and is not lost.
  const std::uint64_t interferences = engine_->context().interferences;
  for (; !due_fetches_.empty(); due_fetches_.pop_front()) {
    const auto [value, held] = items_[due_fetches_.front()];
    if (value != nullptr && held && !engine_->prefetcher().prefetch(*value)) break;
  }
  return engine_->context().interferences == interferences;
}

void Follower::advance(std::uint64_t hash) {
  const Index moment = plan_->actions[next_].position.moment;
  if (step_->moments[moment].hash != hash || moment == step_->size() - 1) return stop();
  finish_moment();
}

// Only a call is prepared for. For another moment the engine has done the replays by itself.
void Follower::finish_moment() {
  const Index moment = plan_->actions[next_].position.moment;
  while (plan_->actions[next_].position.moment == moment) {
    begin_run();
    end_run();
  }
}

Value* Follower::victim() {
  Value* soonest_stored = nullptr;  // Evicting one that is being stored would wait for that.
  for (std::size_t offer = first_offer_; offer < offers_.size(); ++offer) {
    const auto [value, held] = items_[offers_[offer]];
    if (value == nullptr || held || !engine_->residency().can_evict(*value)) {
      std::swap(offers_[offer], offers_[first_offer_++]);
    } else if (!engine_->context().is_in_transit(*value)) {
      return value;
    } else if (soonest_stored == nullptr ||
               value->offloading.transfer_end < soonest_stored->offloading.transfer_end) {
      soonest_stored = value;
    }
  }
  return soonest_stored;
}

bool Follower::retains(const Value& value) const {
  const Index item = item_of(value);
  return item != kNone && items_[item].held;
}

bool Follower::has_dropped(const Value& value) const {
  const Index item = item_of(value);
  return item != kNone && !items_[item].held;
}

void Follower::on_created(Value& value) {
  if (created_ >= std::ssize(step_->items)) return;
  numbers_[value] = created_;
  items_[created_++] = {&value, true};
}

void Follower::on_destroyed(const Value& value) {
  if (const Index item = item_of(value); item != kNone) items_[item] = {};
}

void Follower::on_evictable(const Value& value) {
  const Index item = item_of(value);
  if (item != kNone && !items_[item].held) offers_.push_back(item);
}

Index Follower::item_of(const Value& value) const {
  const Index item = numbers_.get(value);
  return item != kNone && item < std::ssize(items_) && items_[item].value == &value ? item : kNone;
}

// Inputs are let go before a replay, so that it may take their buffers.
void Follower::begin_run() {
  queue_transfers();
  for (const Index item : step_->outputs_of(plan_->actions[next_].position.op)) {
    items_[item].held = true;
  }
  for (const Index item : plan_->dropped_by(next_)) items_[item].held = false;
}

void Follower::end_run() {
  for (const Index item : plan_->dropped_by(next_)) {
    Value* value = items_[item].value;
    if (value == nullptr) continue;
    engine_->residency().settle(*value);
    if (value->is_resident()) offers_.push_back(item);
  }
  ++next_;
}

}  // namespace dtr::engine::planner
