#include "runtime/suspension.h"

#include <algorithm>

#include "locking/lock.h"
#include "runtime/origins.h"
#include "runtime/runtime.h"

namespace dtr::runtime {
namespace {

using checkpoint_tensor::HeldInputs;
using checkpoint_tensor::Slot;
using engine::Value;

// Weights and shards that have not been written since their last gather. Keys may be stale.
ska::flat_hash_set<const c10::StorageImpl*>& unwritten() {
  static auto& storages = *new ska::flat_hash_set<const c10::StorageImpl*>;
  return storages;
}

bool is_unwritten(const c10::StorageImpl* storage) { return unwritten().count(storage) != 0; }

std::vector<Value*> find_weights(HeldInputs& held, Storages weights) {
  std::vector<Value*> values;
  for (const c10::StorageImpl* weight : weights) {
    if (Value* value = held.find_intact(weight)) values.push_back(value);
  }
  return values;
}

// Oldest first, so that keeping each shortens the replays of the rest.
std::vector<Value*> all_live_dependents(std::vector<Value*> sources) {
  std::vector<Value*> found;
  ska::flat_hash_set<const engine::Operator*> seen;
  while (!sources.empty()) {
    const Value* source = sources.back();
    sources.pop_back();
    for (const auto& use : source->consumers) {
      if (!seen.insert(use.op).second) continue;
      for (const auto& output : use.op->outputs) {
        if (output.value == nullptr) continue;
        sources.push_back(output.value);
        if (output.value->live) found.push_back(output.value);
      }
    }
  }
  std::ranges::sort(found, {}, &Value::id);
  return found;
}

std::vector<Value*> find_programs_dependents(HeldInputs& held, Storages weights) {
  std::vector<Value*> found = all_live_dependents(find_weights(held, weights));
  std::erase_if(found, [](const Value* value) {
    const CheckpointStorage* storage = Slot::of(*value).storage();
    return storage == nullptr || !storage->may_be_held_by_program();
  });
  return found;
}

// Letting go of an inner block's output can keep the outer block's, so that reason counts too.
bool is_abandoned_output(const Value* value) {
  if (!value->external || HeldInputs::bytes_held_for_history(*value) == 0) return false;
  const Origin* origin =
      Origins::instance().find(HeldInputs::storage_of(*value).unsafeGetStorageImpl());
  return origin != nullptr &&
         (origin->reason == Verdict::kLeavesShardedBlock || origin->reason == Verdict::kKept);
}

// A log is simulated at other limits, for which its history matters.
bool only_counts_bytes(Runtime& runtime) {
  const Scope* scope = runtime.scopes().logging_scope();
  return scope != nullptr && !scope->log && runtime.engine().limit() == engine::kNoLimit &&
         !runtime.settings().minimal;
}

}  // namespace

void note_gather(Storages weights, Storages shards) {
  CheckpointStorage::list_tensors_from_now_on();
  const locking::Lock lock;
  unwritten().insert(weights.begin(), weights.end());
  unwritten().insert(shards.begin(), shards.end());
}

void suspend(Storages weights, Storages shards) {
  const locking::Lock lock;
  if (!std::ranges::all_of(shards, is_unwritten)) return;
  for (Runtime* runtime : Runtime::all()) {
    HeldInputs& held = runtime->held();
    if (find_weights(held, weights).empty() || runtime->device().is_capturing()) continue;
    runtime->storages().keep_all(find_programs_dependents(held, weights),
                                 Verdict::kLeavesShardedBlock);
    if (!RunningKernel::await_replays(weights)) continue;
    for (const c10::StorageImpl* weight : weights) {
      Value* value = held.find_intact(weight);
      if (value != nullptr && is_unwritten(weight) && held.suspended().find(weight) == nullptr) {
        held.suspend(*value);
      }
    }
  }
}

void resume(Storages weights, Storages shards, bool may_be_the_same) {
  const locking::Lock lock;
  may_be_the_same = may_be_the_same && std::ranges::all_of(shards, is_unwritten);
  for (Runtime* runtime : Runtime::all()) {
    HeldInputs& held = runtime->held();
    std::vector<Value*> changed;
    for (const c10::StorageImpl* weight : weights) {
      Value* value = held.suspended().find(weight);
      if (value != nullptr && !held.resume(*value, may_be_the_same)) changed.push_back(value);
    }
    // What was computed from them must never be evicted again.
    runtime->storages().keep_all(all_live_dependents(std::move(changed)));
  }
}

bool does_history_read(Storages weights) {
  const locking::Lock lock;
  return std::ranges::any_of(Runtime::all(), [&](Runtime* runtime) {
    return !find_weights(runtime->held(), weights).empty();
  });
}

void keep_to_plain_peak(Storages freed_weights) {
  const locking::Lock lock;
  for (Runtime* runtime : Runtime::all()) {
    if (!only_counts_bytes(*runtime) || runtime->device().is_capturing()) continue;
    std::vector<Value*> inputs = find_weights(runtime->held(), freed_weights);
    std::ranges::copy_if(runtime->engine().values(), std::back_inserter(inputs),
                         is_abandoned_output);
    // The program has evicted something by hand.
    std::erase_if(inputs, [](const Value* input) { return input->demand > 0; });
    runtime->storages().keep_all(nearest_live_dependents(std::move(inputs)));
  }
}

void note_writes_since_gathers(Storages written, std::string_view op) {
  // All arguments of an operator that communicates count as written, but a gather only reads.
  if (unwritten().empty() || op.starts_with("fsdp::all_gather_copy_in")) return;
  for (const c10::StorageImpl* storage : written) unwritten().erase(storage);
}

}  // namespace dtr::runtime
