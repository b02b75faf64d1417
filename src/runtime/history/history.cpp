#include "runtime/history/history.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <numeric>

#include "checkpoint_tensor/kernel_scope.h"
#include "runtime/history/dependents.h"

namespace dtr::runtime {
namespace {

using engine::Value;

// About what a value, its operator and its record take on the host.
constexpr Bytes kBookkeepingPerValue = 1024;
// Shorter histories are not worth dropping for their bookkeeping alone.
constexpr Bytes kFreeDeadValues = 1024;
// Autograd's graph is about as large as so many, so they are no burden of our making.
constexpr Bytes kFreeDeadValuesPerLiveOne = 32;

constexpr std::size_t kLeastCallsBetweenLooks = 512;
// A look is also due once this much is held for history alone, for each value that it must visit.
constexpr Bytes kHeldBytesPerValue = 2048;
constexpr Bytes kLeastBytesWorthALook = 4096;
// A few ties cost little, and evict() should work on `torch.randn(n).sin()`.
constexpr int kToleratedTies = 3;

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

// What a connected piece of history takes, and what it could free.
struct Balance {
  Bytes held = 0;
  Bytes dead_values = 0;
  Bytes live_values = 0;
  Bytes live_bytes = 0;
  Bytes evicted_bytes = 0;

  void add(const Value& value, Bytes held_bytes) {
    held += held_bytes;
    if (value.producer == nullptr) return;
    ++(value.is_live() ? live_values : dead_values);
    if (value.is_live()) live_bytes += value.bytes;
    if (value.is_live() && !value.is_resident()) evicted_bytes += value.bytes;
  }

  Bytes bookkeeping() const {
    const Bytes free = kFreeDeadValues + kFreeDeadValuesPerLiveOne * live_values;
    return std::max<Bytes>(0, dead_values - free) * kBookkeepingPerValue;
  }
};

// Joins each operator's outputs with its inputs. What the program holds too, such as a weight,
// joins nothing.
Pieces find_pieces(std::span<Value* const> values, const std::vector<Bytes>& held) {
  Pieces pieces(values.size());
  for (const Value* value : values) {
    if (value->producer == nullptr && held[value->index] == 0) continue;
    for (const auto& use : value->consumers) {
      for (const auto& output : use.op->outputs) {
        if (output.value != nullptr) pieces.join(output.value->index, value->index);
      }
    }
  }
  return pieces;
}

// Whether all that depends on a held input is resident, so that it can go without a replay.
bool is_needed_by_no_replay(const Value& input) {
  return input.demand == 0 && input.pending == 0 && input.locks == 0;
}

// The values that take no more memory than an input which is held only to recompute them.
std::vector<Value*> find_cheaper_than_input(std::span<Value* const> values,
                                            const std::vector<Bytes>& held, bool may_recompute) {
  std::vector<Value*> cheaper;
  std::vector<Value*> tied;
  int ties = 0;
  for (Value* input : values) {
    std::vector<Value*> dependents;
    if (held[input->index] < kLeastBytesWorthALook ||
        (!may_recompute && !is_needed_by_no_replay(*input)) ||
        !find_dependents({input}, kMostOperatorsNearby, dependents)) {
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

bool History::has_abandoned_much() {
  return held_.bytes_ever_abandoned() - abandoned_then_ >
         kHeldBytesPerValue * static_cast<Bytes>(engine_.values().size());
}

void History::trim(Moment moment) {
  const std::size_t values = engine_.values().size();
  values_then_ = std::min(values_then_, values);
  if (moment == Moment::kBeforeCall) {
    held_.look_for_abandoned();
    if (++calls_ < std::max(kLeastCallsBetweenLooks, values_then_) && !has_abandoned_much()) return;
  } else if (4 * calls_ < values) {
    return;
  }
  calls_ = 0;
  values_then_ = values;
  if (device_.is_capturing()) return;
  // A backward pass is about to release what is live, and needs all the room that it can get.
  const bool in_backward =
      moment == Moment::kBeforeCall && steps_.phase() == StepTracker::Phase::kBackward;
  const std::vector<Value*> found = find_uneconomic({
      .may_recompute = !in_backward,
      .counts_bookkeeping = !in_backward,
      .expects_backward = c10::GradMode::is_enabled(),
      // After a step a tie is optimizer state cloned from a gradient that is now stale.
      .drops_ties = moment == Moment::kAfterStep,
  });
  try {
    storages_.keep_all(found);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // Trimming is optional. The values are as they were, and an error recurs if one is used.
  }
}

bool History::trim_before_evicting() {
  if (checkpoint_tensor::KernelScope::active()) return false;  // Its call has just trimmed.
  held_.look_for_abandoned(/*now=*/true);
  return has_abandoned_much() &&
         keep_resident(find_uneconomic({.may_recompute = false, .counts_bookkeeping = false}));
}

bool History::let_go_of(Bytes bytes) {
  std::vector<std::pair<Bytes, Value*>> inputs;
  Bytes total = 0;
  for (Value* value : engine_.values()) {
    if (!value->is_external() || value->is_live() || !is_needed_by_no_replay(*value)) continue;
    inputs.emplace_back(HeldInputs::bytes_held_for_history(*value), value);
    total += inputs.back().first;
  }
  if (total < bytes) return false;
  // The largest first, as each keeps something resident. A good part, so that looks are few.
  std::ranges::sort(inputs, std::greater<>(),
                    [](const auto& input) { return std::pair(input.first, ~input.second->id); });
  std::vector<Value*> chosen;
  Bytes wanted = std::max(bytes, total / 4);
  for (const auto& [held, input] : inputs) {
    if (wanted <= 0) break;
    chosen.push_back(input);
    wanted -= held;
  }
  return keep_resident(nearest_live_dependents(std::move(chosen)));
}

bool History::keep_resident(const std::vector<Value*>& values) {
  if (values.empty()) return false;
  const Bytes before = engine_.residency().recomputable_bytes();
  const Bytes abandoned = held_.count_abandoned();
  for (Value* value : values) {
    // One that is being stored is about to leave anyway, unless a call has locked it. If another
    // thread comes in during the wait, the caller must look again.
    if (value->locks > 0 && !engine_.transfers().await_store(*value)) return true;
    if (value->is_resident() && !value->is_storing()) storages_.keep_in_place(*value);
  }
  ledger_.on_inputs_dropped(abandoned - held_.count_abandoned());
  return engine_.residency().recomputable_bytes() < before;
}

// The live values to keep, oldest first.
std::vector<Value*> History::find_uneconomic(const Rules& rules) {
  const auto values = engine_.values();
  abandoned_then_ = held_.bytes_ever_abandoned();

  std::vector<Bytes> held(values.size());
  Balance whole;
  for (const Value* value : values) {
    if (value->is_external()) held[value->index] = HeldInputs::bytes_held_for_history(*value);
    // While a backward pass is to come, offloading it is better than keeping its dependents.
    if (value->is_offloadable() && !value->is_live() && (rules.drops_ties || !steps_.has_graph())) {
      held[value->index] = value->bytes;
    }
    whole.add(*value, held[value->index]);
  }
  if (whole.held == 0 && whole.dead_values <= kFreeDeadValues) return {};

  Pieces pieces = find_pieces(values, held);
  std::vector<Balance> balances(values.size());
  for (const Value* value : values) {
    balances[pieces.root(value->index)].add(*value, held[value->index]);
  }
  const Bytes room = engine_.residency().room();
  const auto is_uneconomic = [&](const Balance& piece) {
    if (piece.evicted_bytes > 0 && !rules.may_recompute) return false;
    // Bookkeeping is not under the limit, so it is no reason to fill that with what must then stay.
    const bool counts = rules.counts_bookkeeping && piece.live_bytes <= room / 2;
    const Bytes bookkeeping = counts ? piece.bookkeeping() : 0;
    // With no backward pass to come, a long history would hardly ever be worth replaying.
    if (bookkeeping > 0 && !rules.expects_backward) return true;
    return piece.held + bookkeeping + (rules.drops_ties ? 1 : 0) > piece.live_bytes;
  };
  std::vector<Value*> found = find_cheaper_than_input(values, held, rules.may_recompute);
  for (Value* value : values) {
    if (value->is_live() && value->producer != nullptr &&
        is_uneconomic(balances[pieces.root(value->index)])) {
      found.push_back(value);
    }
  }
  sort_oldest_first(found);
  found.erase(std::ranges::unique(found).begin(), found.end());
  return found;
}

}  // namespace dtr::runtime
