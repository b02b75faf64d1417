#include "runtime/suspension.h"

#include "locking/lock.h"
#include "runtime/runtime.h"

namespace dtr::runtime {
namespace {

using checkpoint_tensor::HeldInputs;
using checkpoint_tensor::Slot;
using engine::Value;

std::vector<Value*> find_weights(HeldInputs& held, Storages weights) {
  std::vector<Value*> values;
  for (const c10::StorageImpl* weight : weights) {
    if (Value* value = held.find_intact(weight)) values.push_back(value);
  }
  return values;
}

std::vector<Value*> find_programs_dependents(HeldInputs& held, Storages weights) {
  std::vector<Value*> found = all_live_dependents(find_weights(held, weights));
  std::erase_if(found, [](const Value* value) {
    const CheckpointStorage* storage = Slot::of(*value).storage();
    return storage == nullptr || !storage->may_be_held_by_program();
  });
  return found;
}

}  // namespace

void suspend(Storages weights, Storages shards) {
  const locking::Lock lock;
  for (Runtime* runtime : Runtime::all()) {
    HeldInputs& held = runtime->held();
    if (find_weights(held, weights).empty() || runtime->device().is_capturing()) continue;
    runtime->storages().keep_all(find_programs_dependents(held, weights),
                                 Verdict::kLeavesShardedBlock);
    if (!RunningKernel::await_replays(weights)) continue;
    for (Value* value : find_weights(held, weights)) held.suspend(*value, shards);
  }
}

void resume(Storages weights, bool are_the_same) {
  const locking::Lock lock;
  for (Runtime* runtime : Runtime::all()) {
    std::vector<Value*> changed;
    for (const c10::StorageImpl* weight : weights) {
      if (Value* value = runtime->held().resume(weight, are_the_same)) changed.push_back(value);
    }
    // What was computed from them can never be evicted again.
    runtime->storages().keep_all(all_live_dependents(std::move(changed)));
  }
}

}  // namespace dtr::runtime
