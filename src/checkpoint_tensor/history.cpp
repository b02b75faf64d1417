#include "checkpoint_tensor/history.h"

#include <algorithm>
#include <numeric>

namespace dtr::checkpoint_tensor {
namespace {

using engine::Value;

// About what a value, its operator and its record take on the host.
constexpr Bytes kBookkeepingPerValue = 1024;
// Shorter histories are not worth dropping for their bookkeeping alone.
constexpr Bytes kFreeDeadValues = 1024;

constexpr std::size_t kLeastCallsBetweenLooks = 512;
// A look is also due once this much is held for history alone, for each value that it must visit.
constexpr Bytes kHeldBytesPerValue = 2048;
constexpr Bytes kLeastBytesWorthALook = 4096;
// How far from an input its nearest live dependents are sought.
constexpr std::size_t kMostOperatorsNearInput = 64;
// A few ties cost little, and evict() should work on `torch.randn(n).sin()`.
constexpr int kToleratedTies = 3;

void sort_oldest_first(std::vector<Value*>& values) {
  std::ranges::sort(values, [](const Value* a, const Value* b) { return a->id < b->id; });
}

class Pieces {
 public:
  explicit Pieces(std::size_t size) : parent_(size) {
    std::iota(parent_.begin(), parent_.end(), 0);
  }

  std::size_t root(std::size_t i) {
    while (parent_[i] != i) i = parent_[i] = parent_[parent_[i]];
    return i;
  }

  void join(std::size_t a, std::size_t b) { parent_[root(a)] = root(b); }

 private:
  std::vector<std::size_t> parent_;
};

struct Balance {
  Bytes held = 0;
  Bytes dead_values = 0;
  Bytes evictable = 0;

  void add(const Value& value, Bytes held_bytes) {
    held += held_bytes;
    if (value.external) return;
    if (value.live) {
      evictable += value.bytes;
    } else {
      ++dead_values;
    }
  }

  Bytes cost() const {
    return held + std::max<Bytes>(0, dead_values - kFreeDeadValues) * kBookkeepingPerValue;
  }
};

// Appends the nearest live dependents. False if it gave up, at more than `most` operators.
bool find_dependents(std::vector<Value*> sources, std::size_t most, std::vector<Value*>& found) {
  ska::flat_hash_set<const engine::Operator*> seen;
  while (!sources.empty()) {
    const Value* source = sources.back();
    sources.pop_back();
    for (const auto& use : source->consumers) {
      if (!seen.insert(use.op).second) continue;
      if (seen.size() > most) return false;
      for (const auto& output : use.op->outputs) {
        if (output.value != nullptr) (output.value->live ? found : sources).push_back(output.value);
      }
    }
  }
  return true;
}

// The values that take no more memory than an input which is held only to recompute them.
std::vector<Value*> find_cheaper_than_input(std::span<Value* const> values,
                                            const std::vector<Bytes>& held) {
  std::vector<Value*> cheaper;
  std::vector<Value*> tied;
  int ties = 0;
  for (Value* input : values) {
    std::vector<Value*> dependents;
    if (held[input->index] < kLeastBytesWorthALook ||
        !find_dependents({input}, kMostOperatorsNearInput, dependents)) {
      continue;
    }
    Bytes bytes = 0;
    for (const Value* dependent : dependents) bytes += dependent->bytes;
    if (bytes > held[input->index]) continue;
    const bool tie = bytes == held[input->index];
    ties += tie ? 1 : 0;
    std::ranges::copy(dependents, std::back_inserter(tie ? tied : cheaper));
  }
  if (ties > kToleratedTies) std::ranges::copy(tied, std::back_inserter(cheaper));
  return cheaper;
}

}  // namespace

std::vector<Value*> nearest_live_dependents(std::vector<Value*> sources) {
  std::vector<Value*> found;
  find_dependents(std::move(sources), std::numeric_limits<std::size_t>::max(), found);
  sort_oldest_first(found);
  return found;
}

bool HistoryTrimmer::is_due(Moment moment) {
  const std::size_t values = engine_.values().size();
  values_then_ = std::min(values_then_, values);
  if (moment != Moment::kBeforeCall) return 4 * calls_ >= values;
  held_.look_for_abandoned();
  return ++calls_ >= std::max(kLeastCallsBetweenLooks, values_then_) ||
         held_.abandoned_bytes() - abandoned_then_ >
             kHeldBytesPerValue * static_cast<Bytes>(values);
}

std::vector<Value*> HistoryTrimmer::find(Moment moment) {
  if (!is_due(moment)) return {};
  const auto values = engine_.values();
  calls_ = 0;
  values_then_ = values.size();
  abandoned_then_ = held_.abandoned_bytes();

  std::vector<Bytes> held(values.size());
  Balance whole;
  for (const Value* value : values) {
    if (value->external) held[value->index] = HeldInputs::bytes_held_for_history(*value);
    whole.add(*value, held[value->index]);
  }
  if (whole.cost() == 0) return {};

  Pieces pieces(values.size());
  for (const Value* value : values) {
    // What the program holds too, such as a weight, joins nothing.
    if (value->external && held[value->index] == 0) continue;
    for (const auto& use : value->consumers) {
      for (const auto& output : use.op->outputs) {
        if (output.value != nullptr) pieces.join(output.value->index, value->index);
      }
    }
  }
  std::vector<Balance> balances(values.size());
  for (const Value* value : values) {
    balances[pieces.root(value->index)].add(*value, held[value->index]);
  }
  std::vector<Value*> found = find_cheaper_than_input(values, held);
  for (Value* value : values) {
    if (!value->live || value->external) continue;
    const Balance& balance = balances[pieces.root(value->index)];
    // After a step a tie is optimizer state cloned from a gradient that is now stale.
    const bool tie = moment == Moment::kAfterStep && balance.cost() == balance.evictable;
    if (tie || balance.cost() > balance.evictable) found.push_back(value);
  }
  std::erase_if(found, [](const Value* value) { return value->locks > 0; });
  sort_oldest_first(found);
  found.erase(std::ranges::unique(found).begin(), found.end());
  return found;
}

}  // namespace dtr::checkpoint_tensor
