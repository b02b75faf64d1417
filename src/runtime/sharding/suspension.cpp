#include "runtime/sharding/suspension.h"

#include <algorithm>

#include "runtime/history/dependents.h"

namespace dtr::runtime {
namespace {

using engine::Value;

bool is_held_only_by_autograd(const Value* value) {
  const CheckpointStorage* storage = Slot::of(*value).storage();
  return storage == nullptr || !storage->may_be_held_by_program();
}

// A block's output is a result that we have kept. It is abandoned once the program has dropped it.
bool is_abandoned_output(const Value* value) {
  if (!value->is_external() || HeldInputs::bytes_held_for_history(*value) == 0) return false;
  const CheckpointStorage* storage =
      CheckpointStorage::from(HeldInputs::storage_of(*value).unsafeGetStorageImpl());
  return storage != nullptr && !storage->kept_by_user && !storage->exposed;
}

}  // namespace

std::vector<Value*> Suspension::find_weights(Storages weights) {
  std::vector<Value*> values;
  for (const c10::StorageImpl* weight : weights) {
    if (Value* value = held_.find_intact(weight)) values.push_back(value);
  }
  return values;
}

bool Suspension::are_unwritten(Storages storages) const {
  return std::ranges::all_of(
      storages, [&](const c10::StorageImpl* one) { return writes_.is_unwritten(one); });
}

void Suspension::suspend(Storages weights, Storages shards) {
  if (!are_unwritten(shards) || find_weights(weights).empty() || device_.is_capturing()) return;
  std::vector<Value*> held_by_program = all_live_dependents(find_weights(weights));
  std::erase_if(held_by_program, is_held_only_by_autograd);
  storages_.keep_all(held_by_program, Verdict::kLeavesShardedBlock);
  if (!kernels_.await_replays(weights)) return;
  for (const c10::StorageImpl* weight : weights) {
    Value* value = held_.find_intact(weight);
    if (value != nullptr && writes_.is_unwritten(weight) && held_.find_waiting(weight) == nullptr)
      held_.suspend(*value, all_dependent_operators(*value));
  }
}

void Suspension::resume(Storages weights, Storages shards, bool may_be_the_same) {
  may_be_the_same = may_be_the_same && are_unwritten(shards);
  std::vector<Value*> changed;
  for (const c10::StorageImpl* weight : weights) {
    Value* value = held_.find_waiting(weight);
    if (value != nullptr && !held_.resume(*value, may_be_the_same)) changed.push_back(value);
  }
  // What was computed from them must never be evicted again.
  storages_.keep_all(all_live_dependents(std::move(changed)));
}

void Suspension::free_what_fsdp_frees(Storages freed_weights) {
  // A log is simulated at other limits, for which its history matters.
  const auto scope = scopes_.logging_scope();
  const bool only_counts_bytes = scope != nullptr && !scope->log &&
                                 engine_.limit() == engine::kNoLimit && !scopes_.settings().minimal;
  if (!only_counts_bytes || device_.is_capturing()) return;
  std::vector<Value*> inputs = find_weights(freed_weights);
  std::ranges::copy_if(engine_.values(), std::back_inserter(inputs), is_abandoned_output);
  // An input is in demand only if the program has evicted something by hand. That stays evicted.
  std::erase_if(inputs, [](const Value* input) { return input->demand > 0; });
  storages_.keep_all(nearest_live_dependents(std::move(inputs)));
}

}  // namespace dtr::runtime
