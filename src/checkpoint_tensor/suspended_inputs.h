// The held inputs whose bytes are gone for a while, and the replays that must wait for them. See
// Note [Suspended weights]. All members need the lock.
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/util/flat_hash_map.h>

#include <vector>

#include "engine/graph.h"

namespace dtr::checkpoint_tensor {

class SuspendedInputs {
 public:
  // While it exists, the value cannot be read.
  class Suspension {
   public:
    // REQUIRES: no other is waiting for the storage, which is the value's and outlives this.
    Suspension(SuspendedInputs& all, engine::Value& value, c10::StorageImpl& storage);
    Suspension(const Suspension&) = delete;
    Suspension& operator=(const Suspension&) = delete;
    ~Suspension();

    // The storage has been filled again. Returns whether with the same bytes, as far as we can see.
    bool stop_waiting();
    bool is_waiting() const { return is_waiting_; }

   private:
    friend SuspendedInputs;

    SuspendedInputs& all_;
    engine::Value& value_;
    c10::StorageImpl& storage_;
    std::vector<std::uint64_t> dependent_operators_;
    std::size_t digest_;
    bool is_waiting_ = true;
  };

  // The value that waits for this storage to be filled again, or null.
  engine::Value* find(const c10::StorageImpl* storage) const;
  // Whether the operator descends from a suspended value. Inputs that are resident are no excuse,
  // as a replay may evict them.
  bool blocks(const engine::Operator& op) const {
    return !blocked_.empty() && blocked_.count(op.id) != 0;
  }

 private:
  ska::flat_hash_map<const c10::StorageImpl*, Suspension*> waiting_;
  ska::flat_hash_map<std::uint64_t, int> blocked_;  // Counts the suspensions, by operator.
};

}  // namespace dtr::checkpoint_tensor
