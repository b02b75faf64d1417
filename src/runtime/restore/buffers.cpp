#include "runtime/restore/buffers.h"

#include "runtime/history/dependents.h"

namespace dtr::runtime {

bool Buffers::may_evict(const engine::Value& value) {
  // A holder that is none of our tensors could read the storage unseen.
  const CheckpointStorage* storage = Slot::of(value).storage();
  if (storage != nullptr && std::cmp_greater(checkpoint_tensor::holders<c10::StorageImpl>(*storage),
                                             storage->tensors.load())) {
    return false;
  }
  return !limiter_.is_raised() ||
         !costs_more_memory_than_it_frees(value, engine_.residency().recomputable_bytes());
}

void Buffers::free(engine::Value& value) {
  Slot::of(value).buffer() = c10::DataPtr(nullptr, device_.id());
  ledger_.on_freed(value.bytes);
  if (value.offloading.replays_wait) slowdown_.blame_replays_for(Slot::of(value).last_wait);
}

}  // namespace dtr::runtime
