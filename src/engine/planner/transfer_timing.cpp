#include "engine/planner/transfer_timing.h"

#include <algorithm>
#include <queue>
#include <ranges>

namespace dtr::engine::planner {
namespace {

// Fetches begin as if they took this part longer, as no time is known exactly.
constexpr Nanos kSlackParts = 4;

// Actions are those of the plan for the fetching step.
class Timing {
 public:
  Timing(const Plan& plan, const FetchingStep& fetching, const Step& original, Bytes limit,
         const Link& link)
      : plan_(plan), fetching_(fetching), step_(fetching.step), original_(original), limit_(limit),
        link_(link) {
    for (const Plan::Action& action : plan.actions) peaks_.push_back(action.peak);
    find_transfers();
    begin_fetches_early();
  }

  bool fits_the_link() const {
    std::vector<bool> is_stored(step_.items.size());
    for (const Store& store : stores_) is_stored[store.item] = true;
    for (const Offloadable& constant : step_.offloadables) is_stored[constant.item] = true;
    Bytes bytes = 0;
    for (std::size_t i = 0; i < is_stored.size(); ++i)
      bytes += is_stored[i] ? step_.items[i].bytes : 0;
    return bytes <= link_.capacity;
  }

  Plan to_original() const {
    Plan plan;
    std::vector<Index> new_actions;  // Of a transfer's own action, the next run.
    for (Index action = 0; action < size(); ++action) {
      new_actions.push_back(static_cast<Index>(plan.actions.size()));
      if (is_run(action) || is_creation(action)) {
        std::ranges::copy(plan_.dropped_by(action), std::back_inserter(plan.dropped));
      }
      if (!is_run(action)) continue;
      const auto [moment, op] = plan_.actions[action].position;
      const Position position{fetching_.original_moments[moment], fetching_.original_moments[op]};
      plan.actions.push_back({position, static_cast<Index>(plan.dropped.size()), peaks_[action]});
      if (position.is_replay()) plan.cost += duration(action);
    }
    for (const Store& store : stores_) {
      if (store.after + 1 < size())
        plan.transfers.push_back({new_actions[store.after + 1], store.item, false});
    }
    for (const Fetch& fetch : fetches_)
      plan.transfers.push_back({new_actions[fetch.begin], fetch.item, true});
    std::ranges::stable_sort(plan.transfers, {}, &Plan::Transfer::action);
    for (const Offloadable& constant : std::views::reverse(step_.offloadables)) {
      if (constant.is_older) plan.leaving.push_back(constant.item);
    }
    plan.wait = model_wait();
    plan.cost += plan.wait;
    return plan;
  }

 private:
  struct Fetch {
    Index item;
    Index earliest;
    Index needed;
    Index begin = needed;
  };
  struct Store {
    Index item;
    Index after;
  };

  Index size() const { return static_cast<Index>(plan_.actions.size()); }
  Bytes bytes_of(Index item) const { return step_.items[item].bytes; }

  // Of a kernel, and not of a fetch or a load.
  bool is_run(Index action) const {
    const Position position = plan_.actions[action].position;
    return position.is_replay() ? !step_.moments[position.op].is_fetched
                                : !fetching_.is_load(position.op);
  }

  // The load that stands for the making of a constant within the step.
  bool is_creation(Index action) const {
    const Position position = plan_.actions[action].position;
    return !position.is_replay() && fetching_.is_load(position.op) &&
           !is_older_[step_.outputs_of(position.op).front()];
  }

  Nanos duration(Index action) const {
    const Index op = fetching_.original_moments[plan_.actions[action].position.op];
    return is_run(action) ? original_.moments[op].cost : 0;
  }

  void find_transfers() {
    is_older_.resize(step_.items.size());
    for (const Offloadable& constant : step_.offloadables)
      is_older_[constant.item] = constant.is_older;
    std::vector<Index> changed_by(step_.items.size(), kNone);  // Since it was last stored.
    std::vector<Index> dropped_at(step_.items.size(), kNone);
    const auto store_if_changed = [&](Index item) {
      if (changed_by[item] != kNone)
        stores_.push_back({item, std::exchange(changed_by[item], kNone)});
    };
    auto write = step_.writes.begin();
    for (Index action = 0; action < size(); ++action) {
      const Position position = plan_.actions[action].position;
      const bool makes = !position.is_replay() && (is_run(action) || is_creation(action));
      for (const Index item : step_.outputs_of(position.op)) {
        if (makes) {
          changed_by[item] = action;
        } else if (!is_run(action) && std::ranges::count(plan_.dropped_by(action), item) == 0) {
          store_if_changed(item);
          fetches_.push_back({item, dropped_at[item] + 1, action});
        }
      }
      for (; makes && write != step_.writes.end() && write->moment == position.moment; ++write) {
        changed_by[write->item] = action;
      }
      for (const Index item : plan_.dropped_by(action)) dropped_at[item] = action;
    }
    for (const Offloadable& constant : step_.offloadables) {
      if (outlives_its_last_read(constant, dropped_at[constant.item]))
        store_if_changed(constant.item);
    }
    std::ranges::stable_sort(stores_, {}, &Store::after);
  }

  // As a gradient does until zero_grad(). Its memory can then be had only by way of a store.
  bool outlives_its_last_read(const Offloadable& constant, Index last_read) const {
    constexpr Index kMomentsOfATemporary = 8;
    if (constant.until == kNever) return true;
    return last_read != kNone && step_.items[constant.item].released_at - kMomentsOfATemporary >
                                     plan_.actions[last_read].position.moment;
  }

  void begin_fetches_early() {
    std::vector<Nanos> starts{0};
    for (Index action = 0; action < size(); ++action)
      starts.push_back(starts.back() + duration(action));
    // The latest action before which each can begin, if those after it are to be in time too.
    std::vector<Index> latest(fetches_.size());
    Nanos deadline = kForever;
    for (std::size_t i = fetches_.size(); i-- > 0;) {
      const Nanos time = link_.time(bytes_of(fetches_[i].item));
      deadline = std::min(deadline, starts[fetches_[i].needed]) - time - time / kSlackParts;
      latest[i] =
          static_cast<Index>(std::ranges::upper_bound(starts, deadline) - starts.begin()) - 1;
    }
    Index previous = 0;  // The link serves them in order, so none may get ahead of another.
    for (std::size_t i = 0; i < fetches_.size(); ++i) {
      Fetch& fetch = fetches_[i];
      const Index first = std::max({latest[i], fetch.earliest, previous});
      while (fetch.begin > first && peaks_[fetch.begin - 1] <= limit_ - bytes_of(fetch.item)) {
        peaks_[--fetch.begin] += bytes_of(fetch.item);
      }
      previous = fetch.begin;
    }
  }

  // A run waits for its fetches, and for the memory of dropped items that are still being stored.
  Nanos model_wait() const {
    using Leaving = std::pair<Nanos, Bytes>;
    std::priority_queue<Leaving, std::vector<Leaving>, std::greater<>> leaving;
    Bytes leaving_bytes = 0;
    std::vector<Nanos> transfer_ends(step_.items.size());
    Lane outward;
    Lane inward;
    Nanos now = 0;
    Nanos running = 0;
    auto store = stores_.begin();
    auto begun = fetches_.begin();
    auto needed = fetches_.begin();
    for (Index action = 0; action < size(); ++action) {
      for (; !leaving.empty() &&
             (leaving.top().first <= now || leaving_bytes > limit_ - peaks_[action]);
           leaving.pop()) {
        now = std::max(now, leaving.top().first);
        leaving_bytes -= leaving.top().second;
      }
      for (; begun != fetches_.end() && begun->begin == action; ++begun) {
        Nanos& end = transfer_ends[begun->item];
        end = inward.enqueue(std::max(now, end), link_.time(bytes_of(begun->item)));
      }
      for (; needed != fetches_.end() && needed->needed == action; ++needed) {
        now = std::max(now, transfer_ends[needed->item]);
      }
      now += duration(action);
      running += duration(action);
      for (; store != stores_.end() && store->after == action; ++store) {
        transfer_ends[store->item] = outward.enqueue(now, link_.time(bytes_of(store->item)));
      }
      for (const Index item : plan_.dropped_by(action)) {
        if (transfer_ends[item] <= now) continue;
        leaving.emplace(transfer_ends[item], bytes_of(item));
        leaving_bytes += bytes_of(item);
      }
    }
    return now - running;
  }

  const Plan& plan_;
  const FetchingStep& fetching_;
  const Step& step_;
  const Step& original_;
  Bytes limit_;
  const Link& link_;
  std::vector<bool> is_older_;  // By item.
  std::vector<Bytes> peaks_;    // By action, with what is fetched early.
  std::vector<Fetch> fetches_;  // In the order of their need.
  std::vector<Store> stores_;
};

}  // namespace

std::optional<Plan> time_transfers(const Plan& plan, const FetchingStep& fetching,
                                   const Step& original, Bytes limit, const Link& link) {
  const Timing timing(plan, fetching, original, limit, link);
  return timing.fits_the_link() ? std::optional(timing.to_original()) : std::nullopt;
}

}  // namespace dtr::engine::planner
