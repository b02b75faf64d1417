#include "engine/planner/fetching_step.h"

#include <algorithm>
#include <tuple>

namespace dtr::engine::planner {
namespace {

bool is_saved_for_backward(const Step& step, const Item& item) {
  const auto next = std::ranges::upper_bound(step.backward_starts, item.producer);
  return next != step.backward_starts.end() && *next <= item.released_at;
}

// From 0 to 1. Whichever part of that range is taken, its numbers are evenly spread.
double scatter(Index number) {
  constexpr std::uint32_t kGoldenRatio = 0x9e3779b9;
  return static_cast<double>(static_cast<std::uint32_t>(number) * kGoldenRatio) / 0x1p32;
}

// Layers are alike, so at one price a kind of result would be fetched in all of them or in none.
double spread_of_price(Index moment) { return 0.75 + 0.5 * scatter(moment); }

// Chooses the operators whose results cost less to fetch than to remake. An input that backward
// needs anyway adds nothing to remaking, and any other adds its own cheaper way back.
void choose_fetched_results(Step& step, const Link& link, double price) {
  std::vector<double> cheapest(step.moments.size());
  for (Index index = 0; index < step.size(); ++index) {
    Moment& moment = step.moments[index];
    auto remaking = static_cast<double>(moment.cost);
    for (const Index input : step.inputs_of(index)) {
      const Item& item = step.items[input];
      if (item.producer != kNone && !is_saved_for_backward(step, item)) {
        remaking += cheapest[item.producer];
      }
    }
    Bytes bytes = 0;
    bool lasts = true;  // A write in place would have to wait for the store.
    for (const Index output : step.outputs_of(index)) {
      bytes += step.items[output].bytes;
      lasts = lasts && step.items[output].lost_at == kNever;
    }
    const double fetching = price * static_cast<double>(link.time(bytes));
    moment.is_fetched = bytes > 0 && lasts && fetching * spread_of_price(index) < remaking;
    cheapest[index] = moment.is_fetched ? fetching : remaking;
    if (!moment.is_fetched) continue;
    moment.cost = static_cast<Nanos>(fetching);
    moment.replay_scratch = bytes - moment.allocates;
  }
}

// Those that stay are the ones that would travel most: both ways as they are written, and twice as
// two passes read them. Among equals they are spread over the step, so that the link has work to do
// beside every layer.
std::vector<Offloadable> choose_leaving(const Step& step, const std::vector<Index>& first_reads,
                                        Bytes staying_bytes) {
  constexpr Index kPartsBetweenPasses = 16;
  std::vector<bool> is_written(step.items.size());
  for (const Write& write : step.writes) is_written[write.item] = true;
  std::vector<bool> is_read_again(step.items.size());
  for (Index moment = 0; moment < step.size(); ++moment) {
    for (const Index item : step.inputs_of(moment)) {
      is_read_again[item] = moment - first_reads[item] > step.size() / kPartsBetweenPasses;
    }
  }
  std::vector<Offloadable> constants = step.offloadables;
  std::ranges::stable_sort(constants, {}, [&](const Offloadable& constant) {
    const Index item = constant.item;
    return std::tuple(!constant.is_older, first_reads[item] == kNever, !is_written[item],
                      !is_read_again[item], scatter(item));
  });
  std::vector<Offloadable> leaving;
  for (const Offloadable& constant : constants) {
    if (constant.is_taken_out || constant.from >= step.size()) continue;
    const Bytes bytes = step.items[constant.item].bytes;
    if (bytes <= staying_bytes) {
      staying_bytes -= bytes;
    } else {
      leaving.push_back(constant);
    }
  }
  return leaving;
}

void take_from_fixed_memory(Step& step) {
  std::vector<Bytes> changes(step.moments.size() + 1);
  for (const Offloadable& constant : step.offloadables) {
    changes[constant.from] += step.items[constant.item].bytes;
    changes[std::clamp(constant.until, constant.from, step.size())] -=
        step.items[constant.item].bytes;
  }
  Bytes level = 0;
  for (Index index = 0; index < step.size(); ++index) {
    Moment& moment = step.moments[index];
    moment.fixed_peak -= level + std::max<Bytes>(changes[index], 0);
    level += changes[index];
    moment.fixed -= level;
  }
}

std::vector<Index> find_first_reads(const Step& step) {
  std::vector<Index> first_reads(step.items.size(), kNever);
  for (Index moment = step.size(); moment-- > 0;) {
    for (const Index item : step.inputs_of(moment)) first_reads[item] = moment;
  }
  return first_reads;
}

}  // namespace

FetchingStep::FetchingStep(const Step& original, const Link& link, const OffloadChoice& choice)
    : step(original) {
  const std::vector<Index> first_reads = find_first_reads(original);
  choose_fetched_results(step, link, choice.price);
  step.offloadables = choose_leaving(original, first_reads, choice.staying_bytes);
  take_from_fixed_memory(step);

  const auto loaded_at = [&](const Offloadable& constant) {
    return constant.is_older ? first_reads[constant.item] : constant.from;
  };
  std::ranges::stable_sort(step.offloadables, {}, loaded_at);
  std::vector<Moment> moments;
  std::vector<Index> new_moments;  // By the original's.
  std::vector<Index> loads;
  auto constant = step.offloadables.begin();
  for (Index index = 0; index < step.size(); ++index) {
    for (; constant != step.offloadables.end() && loaded_at(*constant) == index; ++constant) {
      const Bytes bytes = step.items[constant->item].bytes;
      const auto output = static_cast<Index>(step.outputs.size());
      step.outputs.push_back(constant->item);
      loads.push_back(static_cast<Index>(moments.size()));
      moments.push_back(
          {.cost = static_cast<Nanos>(choice.price * static_cast<double>(link.time(bytes))),
           .fixed = step.moments[index].fixed,
           .fixed_peak = step.moments[index].fixed,
           .allocates = bytes,
           .is_fetched = true,
           .first_output = output,
           .end_output = output + 1});
    }
    new_moments.push_back(static_cast<Index>(moments.size()));
    moments.push_back(step.moments[index]);
    original_moments.resize(moments.size(), index);
  }

  const auto renumber = [&](Index& moment) {
    if (moment != kNone) moment = moment < original.size() ? new_moments[moment] : kNever;
  };
  for (Item& item : step.items) {
    renumber(item.producer);
    renumber(item.lost_at);
    renumber(item.released_at);
    if (item.fixed_until != 0) renumber(item.fixed_until);
  }
  for (Write& write : step.writes) renumber(write.moment);
  for (std::size_t i = 0; i < loads.size(); ++i) {
    Item& item = step.items[step.offloadables[i].item];
    item = {.bytes = item.bytes, .producer = loads[i], .released_at = item.released_at};
  }
  step.moments = std::move(moments);
}

}  // namespace dtr::engine::planner
