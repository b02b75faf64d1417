#include "runtime/diagnosis/census.h"

#include <map>

#include "checkpoint_tensor/checkpoint_storage.h"
#include "replay/recipe.h"
#include "runtime/diagnosis/verdict_text.h"

namespace dtr::runtime {
namespace {

// About 200 times what listing one tensor takes.
constexpr engine::Nanos kPricePerTensor = 2000;
constexpr engine::Nanos kMostListsSavedUp = 4;

constexpr auto kKinds = std::to_array<std::string_view>(
    {"weights", "gradients", "optimizer state", "activations", "workspace"});

}  // namespace

engine::Nanos Census::price() const {
  return kPricePerTensor *
         static_cast<engine::Nanos>(engine_.values().size() + roles_.size() + origins_.size());
}

void Census::expect_peak() { credit_ = kMostListsSavedUp * price(); }

void Census::after_call(engine::Nanos cost) {
  credit_ += cost;
  // Without a cost this is no call, and what was noticed or reserved meanwhile counts too.
  const Bytes counted = device_.take_high();
  const Bytes high = std::max(counted, cost == 0 ? device_.bytes_in_use() : 0);
  std::shared_ptr<const Snapshot> taken;
  least_telling_high_ = engine::kNoLimit;
  scopes_.for_each_counting([&](Scope& scope) {
    const Snapshot* last = scope.snapshot.get();
    const Bytes least = last != nullptr ? last->peak - last->peak / 100 : 0;
    // A snapshot's peak may include other threads' claims, which never became allocations.
    scope.highest_count = std::max(scope.highest_count, counted);
    least_telling_high_ = std::min({least_telling_high_, least, scope.highest_count});
    if (high < least) return;
    const bool is_far_higher = last == nullptr || high > last->peak + last->peak / 8;
    // Under a limit many moments tie. The one with the least to evict tells the most.
    const bool tells_more = is_far_higher || high > last->peak + last->peak / 256 ||
                            high - engine_.resident_bytes() > last->unevictable + last->peak / 64;
    if (!tells_more || (!is_far_higher && !taken && credit_ < price())) return;
    if (!taken) {
      credit_ = std::clamp(credit_ - price(), engine::Nanos{0}, kMostListsSavedUp * price());
      taken = std::make_shared<const Snapshot>(take(high));
    }
    scope.snapshot = taken;
  });
}

Snapshot Census::take(Bytes peak) const {
  Snapshot snapshot{.in_use = device_.bytes_in_use()};
  snapshot.peak = std::max(peak, snapshot.in_use);
  snapshot.unevictable = snapshot.peak - engine_.resident_bytes();
  snapshot.items.reserve(engine_.values().size() + roles_.size() + origins_.size() + 1);
  for (const engine::Value* value : engine_.values()) {
    if (!value->is_resident() || value->producer == nullptr) continue;
    // A value is anchored when something that we cannot see holds its storage.
    snapshot.items.emplace_back(
        Origin{.reason = value->is_anchored() ? Verdict::kAddressTaken : Verdict::kRecorded,
               .module = replay::Recipe::of(*value->producer).module},
        value->bytes);
  }
  snapshot.items.emplace_back(Origin{.reason = Verdict::kCopiedInput}, held_.copied_bytes());
  const auto add_if_resident = [&](c10::StorageImpl& storage, const Origin& origin) {
    const auto* ours = checkpoint_tensor::CheckpointStorage::tracked(&storage);
    if (storage.device() != device_.id() || (ours != nullptr && !ours->value.load()->is_resident()))
      return;
    snapshot.items.emplace_back(origin, static_cast<Bytes>(storage.nbytes()));
  };
  roles_.for_each([&](c10::StorageImpl& storage, const Role& role) {
    // Only one who offloads would expect these to leave.
    const bool offloads = engine_.link().is_open() && storage.device() == device_.id();
    if (offloads && role.is_replicated && role.is_trained) {
      snapshot.items.emplace_back(Origin{MemoryKind::kGradients, Verdict::kBucket},
                                  static_cast<Bytes>(storage.nbytes()));
    }
    const bool is_held_shard = offloads && role.is_sharded &&
                               checkpoint_tensor::CheckpointStorage::tracked(&storage) == nullptr;
    add_if_resident(storage,
                    {.kind = role.is_weight ? MemoryKind::kWeights : MemoryKind::kOptimizerState,
                     .reason = is_held_shard ? Verdict::kShard : Verdict::kRecorded,
                     .gradients = role.is_trained,
                     .states = role.states,
                     .rows = role.rows,
                     .module = role.module});
  });
  origins_.for_each([&](c10::StorageImpl& storage, const Origin& origin) {
    if (roles_.find(&storage) == nullptr) add_if_resident(storage, origin);
  });
  return snapshot;
}

Explanation Census::explain(const Snapshot& snapshot, Bytes peak, const Scope& scope) const {
  Explanation explanation{.device = device_.id().str(), .peak_bytes = peak};
  // Weights that are older than our count, and have not been read yet, are no part of it. They come
  // last, so that they are what is cut.
  std::map<std::tuple<MemoryKind, std::string_view, Verdict, std::string_view>, Bytes,
           std::greater<>>
      sums;
  for (const auto& [origin, bytes] : snapshot.items) {
    sums[{origin.kind, origin.module, origin.reason,
          names_operator(origin.reason) ? origin.op : ""}] += bytes;
  }
  const Bytes listed = std::min(snapshot.in_use, peak);
  Bytes left = listed;
  for (const auto& [key, sum] : sums) {
    const auto& [kind, module, reason, op] = key;
    const Bytes bytes = std::min(sum, left);
    if (bytes == 0) continue;
    left -= bytes;
    const bool stays = kind == MemoryKind::kActivations ? reason != Verdict::kRecorded
                                                        : reason >= Verdict::kBucket;
    explanation.holdings.push_back({std::string(kKinds[static_cast<std::size_t>(kind)]),
                                    std::string(module), std::string(stays ? describe(reason) : ""),
                                    stays ? remedy(reason, op) : "", bytes});
  }
  if (peak > listed) explanation.holdings.push_back({.kind = "workspace", .bytes = peak - listed});
  if (left > 0) explanation.holdings.push_back({.kind = "other", .bytes = left});
  std::ranges::stable_sort(explanation.holdings, std::greater(), &Explanation::Holding::bytes);
  for (const auto& [module, replays] : scope.replays) {
    explanation.recomputed.emplace_back(replays).module = module;
  }
  std::ranges::stable_sort(explanation.recomputed, std::greater(),
                           &Explanation::Recomputation::seconds);
  return explanation;
}

Explanation Census::explain_peak(Scope& scope) {
  if (scope.open) {
    credit_ = std::max(credit_, price());
    after_call(0);
  }
  scopes_.update_statistics();
  return explain(scope.snapshot ? *scope.snapshot : Snapshot(), scope.stats.peak_bytes, scope);
}

}  // namespace dtr::runtime
