#include "engine/planner/tiled_step.h"

#include <algorithm>
#include <ranges>

namespace dtr::engine::planner {
namespace {

// What a call reads, once its inputs that are born evicted have been replaced by theirs.
struct Chain {
  std::vector<Index> streamed;
  std::vector<Index> sources;
};

class Tiling {
 public:
  Tiling(const Step& step, Bytes least_bytes) : step_(step), is_unborn_(step.items.size()) {
    for (Index moment = 0; moment < step.size(); ++moment) {
      const RowInfo& rows = step.moments[moment].rows;
      const auto outputs = step.outputs_of(moment);
      if (rows.is_split()) longest_ = kLongestSplitChain;
      if (!rows.may_be_born_evicted || rows.result_bytes < least_bytes) continue;
      for (const Index output : outputs) is_unborn_[output] = true;
    }
    while (give_birth_where_needed()) {
    }
  }

  bool is_unborn(Index item) const { return is_unborn_[item]; }

  bool makes_unborn(Index moment) const {
    const auto outputs = step_.outputs_of(moment);
    return !outputs.empty() && is_unborn_[outputs[0]];
  }

  Chain chain_of(Index moment) const {
    Chain chain;
    const auto visit = [&](Index item) {
      std::vector<Index>& list = is_unborn_[item] ? chain.streamed : chain.sources;
      if (std::ranges::count(list, item) == 0) list.push_back(item);
    };
    std::ranges::for_each(step_.inputs_of(moment), visit);
    for (std::size_t i = 0; i < chain.streamed.size() && i <= longest_; ++i) {
      std::ranges::for_each(step_.inputs_of(step_.items[chain.streamed[i]].producer), visit);
    }
    return chain;
  }

 private:
  // Returns whether any result has turned out to be needed whole.
  bool give_birth_where_needed() {
    bool changed = false;
    const auto give_birth = [&](Index item) {
      if (item == kNone || !is_unborn_[item]) return;
      changed = true;
      for (const Index sibling : step_.outputs_of(step_.items[item].producer))
        is_unborn_[sibling] = false;
    };
    for (Index moment = 0; moment < step_.size(); ++moment) {
      for (const Index output : step_.outputs_of(moment)) {
        // A write in place keeps to the form of what it writes.
        const Index old = step_.items[output].overwrites;
        const bool is_in_place = step_.moments[moment].rows.whole_bytes == 0;
        if (is_in_place && (old == kNone || !is_unborn_[old])) give_birth(output);
        if (old != kNone && !is_unborn_[output]) give_birth(old);
      }
      give_birth(step_.moments[moment].whole_item);
      const Chain chain = chain_of(moment);
      const bool reads_what_is_lost = std::ranges::any_of(chain.sources, [&](Index source) {
        return step_.items[source].lost_at < moment && !step_.items[source].is_fixed(moment);
      });
      if (!step_.moments[moment].rows || chain.streamed.size() > longest_ || reads_what_is_lost) {
        std::ranges::for_each(step_.inputs_of(moment), give_birth);
      }
    }
    return changed;
  }

  const Step& step_;
  std::vector<bool> is_unborn_;  // By item.
  std::size_t longest_ = kLongestChain;
};

// A result takes the buffer of a source of its size that nothing reads any more.
void choose_donors(TiledStep& tiled, Bytes least_bytes) {
  Step& step = tiled.step;
  std::vector<Index> last_reads(step.items.size(), kNone);
  for (Index moment = 0; moment < step.size(); ++moment) {
    for (const Index item : step.inputs_of(moment)) last_reads[item] = moment;
  }
  for (Index index = 0; index < step.size(); ++index) {
    Moment& moment = step.moments[index];
    const Bytes bytes = moment.rows.result_bytes;
    if (tiled.ways[index] == Way::kBornEvicted || bytes < least_bytes ||
        moment.rows.whole_bytes == 0)
      continue;
    const auto inputs = step.inputs_of(index);
    const auto donor = std::ranges::find_if(inputs, [&](Index item) {
      const Item& source = step.items[item];
      return source.bytes == bytes && source.producer != kNone && source.lost_at == kNever &&
             last_reads[item] == index;
    });
    if (donor == inputs.end()) continue;
    if (tiled.ways[index] == Way::kWhole) {
      moment.cost += tiling_overhead(moment.cost, moment.rows);
      moment.allocates = bytes + moment.rows.scratch_bytes;
    }
    tiled.ways[index] = Way::kOverAnInput;
    moment.allocates -= bytes;
    moment.replay_scratch += bytes;
    step.items[*donor].lost_at = index;
    if (const auto outputs = step.outputs_of(index); !outputs.empty())
      step.items[outputs[0]].overwrites = *donor;
  }
}

}  // namespace

TiledStep::TiledStep(const Step& original, Bytes least_bytes)
    : step(original), ways(original.moments.size(), Way::kWhole) {
  const Tiling tiling(original, least_bytes);
  step.inputs.clear();
  for (Index index = 0; index < step.size(); ++index) {
    Moment& moment = step.moments[index];
    Chain chain = tiling.chain_of(index);
    Bytes own_bytes =
        std::min(moment.rows.result_bytes, moment.rows.whole_bytes) + moment.rows.narrow_bytes;
    for (const Index further : step.outputs_of(index) | std::views::drop(1))
      own_bytes += original.items[further].bytes;
    const bool has_workspace = moment.rows.whole_bytes - own_bytes >= least_bytes;
    if (tiling.makes_unborn(index)) {
      ways[index] = Way::kBornEvicted;
      chain = {};
      moment.cost = moment.allocates = moment.replay_scratch = 0;
      for (const Index output : step.outputs_of(index)) step.items[output] = {.producer = index};
    } else if (!chain.streamed.empty() || has_workspace) {
      ways[index] = Way::kByTiles;
      Bytes scratch = moment.rows.scratch_bytes;
      moment.cost += tiling_overhead(moment.cost, moment.rows);
      for (const Index item : chain.streamed) {
        const Moment& producer = original.moments[original.items[item].producer];
        moment.cost += producer.cost + tiling_overhead(producer.cost, producer.rows);
        scratch = std::max(scratch, producer.rows.scratch_bytes);
      }
      moment.allocates = own_bytes + scratch;
    }
    moment.first_input = static_cast<Index>(step.inputs.size());
    step.inputs.insert(step.inputs.end(), chain.sources.begin(), chain.sources.end());
    moment.end_input = static_cast<Index>(step.inputs.size());
  }
  choose_donors(*this, least_bytes);
}

std::vector<Bytes> sizes_to_tile(const Step& step, Bytes limit) {
  // Smaller results are cheaper to evict whole, and each size takes a search of its own.
  constexpr Bytes kPartsOfTheRoom = 32;
  constexpr std::size_t kMostSizes = 2;
  std::vector<Bytes> largest_first;
  for (const Moment& moment : step.moments) {
    const Bytes bytes = std::max(moment.rows.result_bytes, moment.rows.whole_bytes / 2);
    if (moment.rows && bytes > (limit - moment.fixed) / kPartsOfTheRoom)
      largest_first.push_back(bytes);
  }
  std::ranges::sort(largest_first, std::greater<>());
  std::vector<Bytes> sizes;
  for (const Bytes bytes : largest_first) {
    // A size stands for those near it, such as the same tensor in a narrower type.
    if (sizes.empty() || (bytes < sizes.back() && sizes.size() < kMostSizes))
      sizes.push_back(bytes / 5 * 2);
  }
  return sizes;
}

}  // namespace dtr::engine::planner
