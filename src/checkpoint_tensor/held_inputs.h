// Note [Held inputs]
// Weights, batches, small results and whatever cannot be replayed stay plain tensors. A recipe
// holds such an input by its storage, as an external value of the engine, so it is never converted,
// evicted or freed while a replay may need it. What remains is to notice a write in time:
//
//     y = x * w     # Evicted.
//     w.add_(1)     # First w's old bytes are copied, or y is recomputed and kept.
//
//  - Operators that we intercept say so, and runtime::Writes acts.
//  - From torch 2.13, a storage calls us when anyone else takes a mutable pointer to it.
//  - Memory that others can reach is copied at once; see Note [Exposed memory].
//  - Each use looks at the size, the version and a few bytes, which shows most other writes early.
//  - A replay finds the rest, and fails; see Note [Checking inputs].
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/util/flat_hash_map.h>

#include "checkpoint_tensor/byte_range.h"
#include "checkpoint_tensor/exposure.h"
#include "device/device.h"
#include "device/storage_map.h"
#include "engine/engine.h"

namespace dtr::checkpoint_tensor {

// `is_late` says that the replay's results have been used already.
[[noreturn]] void throw_changed_unseen(std::string_view reader, bool is_late);

// The plain inputs of one device's recipes.
class HeldInputs {
 public:
  HeldInputs(engine::Engine& engine, device::Device& device, Exposures& exposures)
      : engine_(engine), device_(device), exposures_(exposures) {}

  // Whether a recipe must not read the tensor in place; see Note [Exposed memory].
  bool is_exposed(const at::TensorBase& tensor, bool may_be_a_weight) const;

  // The value that holds the storage in place, or null.
  engine::Value* find(const c10::StorageImpl* storage) const;
  // The same, but forgets a value whose bytes were changed unseen. Only its own replays will fail.
  engine::Value* find_intact(const c10::StorageImpl* storage);
  // A value that has a copy of these very bytes of the storage, or null.
  engine::Value* find_copy(c10::StorageImpl& storage, ByteRange range) const;

  // Each makes a new, live value for the tensor's storage. Only the first kind can be found.
  engine::Value& hold_in_place(const at::TensorBase& tensor);
  engine::Value& hold_to_copy(const at::TensorBase& tensor);
  // Turns a value that the engine has just been told to keep into a held input.
  void hold_kept(engine::Value& value, c10::Storage storage);
  // Gives the value its own copy of these bytes, and lets go of the storage. Other threads may
  // come in meanwhile, as the allocation may evict; see Note [Waiting for a disk].
  void copy(engine::Value& value, ByteRange range);
  // This thread is about to write the value's storage.
  void note_writer(const engine::Value& value);
  // The storage has been written already, so that a value which holds it in place is useless.
  void note_lost(const c10::StorageImpl* storage);
  // The same, by a writer that may do so again. Later recipes will copy the storage.
  void note_changed_unseen(c10::StorageImpl& storage);
  bool is_raced(const c10::StorageImpl* storage) const { return raced_.contains(storage); }

  // See Note [Suspended weights]. Until it is resumed, the value can be neither found nor read.
  // `dependents` has the ids of all operators that descend from it. REQUIRES: it can be found, and
  // no other value waits for its storage.
  void suspend(engine::Value& value, std::vector<std::uint64_t> dependents);
  // False if the bytes have changed, so that the value stays unreadable. REQUIRES: it is suspended.
  bool resume(engine::Value& value, bool may_be_the_same);
  // The suspended value that waits for this storage to be filled again, or null.
  engine::Value* find_waiting(const c10::StorageImpl* storage) const;
  // Whether the operator descends from a suspended value. Inputs that are resident are no excuse,
  // as a replay may evict them.
  bool is_blocked(const engine::Operator& op) const {
    return !blocked_.empty() && blocked_.count(op.id) != 0;
  }

  // The value's bytes, for a replay of `reader`. Throws if they are no longer the recorded ones.
  c10::Storage view(const engine::Value& value, std::string_view reader);
  // Where those bytes begin, and the allocation that they lie in.
  static const void* data_of(const engine::Value& value);
  static const c10::DataPtr& buffer(const engine::Value& value);
  static Bytes bytes_of(const engine::Value& value);
  static bool was_read_as_trained_leaf(const engine::Value& value);
  // Null once the bytes are copied.
  static const c10::Storage& storage_of(const engine::Value& value);
  // REQUIRES: the bytes are copied, and on the host.
  static std::size_t digest_of_copy(const engine::Value& value);
  // What would be freed if the value were gone.
  static Bytes bytes_held_for_history(const engine::Value& value);

  // A storage's write callback fires once, even for a kernel that only reads. This sets them again.
  void rewatch();

  Bytes copied_bytes() const { return copied_bytes_; }
  // An input is abandoned once it is a copy, or the program has dropped it. Weights never are.
  // This is the sum over all that were ever seen to be so, and only grows.
  Bytes bytes_ever_abandoned() const { return bytes_ever_abandoned_; }
  // Looks at the newest held inputs, where batches and noise are, and at one other. Most calls
  // do nothing, unless `now`.
  void look_for_abandoned(bool now = false);
  // Looks at them all, and returns what the abandoned ones take now.
  Bytes count_abandoned();

 private:
  class Held;
  static Held& held(const engine::Value& value);
  void make_findable(engine::Value& value);
  bool is_intact(const Held& input) const;
  void look_at(std::size_t index);

  engine::Engine& engine_;
  device::Device& device_;
  Exposures& exposures_;
  ska::flat_hash_map<const c10::StorageImpl*, engine::Value*> in_place_;
  ska::flat_hash_map<const c10::StorageImpl*, engine::Value*> last_copies_;  // Keys may be stale.
  // Storages that one thread reads and another writes. That write may outlast our look at the
  // bytes, so they are not checked: as in plain PyTorch, a reader sees some of each state.
  device::StorageSet raced_;
  ska::flat_hash_map<const c10::StorageImpl*, engine::Value*> waiting_;
  ska::flat_hash_map<std::uint64_t, int> blocked_;  // Counts the suspensions, by operator.
  Bytes copied_bytes_ = 0;
  Bytes abandoned_bytes_ = 0;
  Bytes bytes_ever_abandoned_ = 0;
  std::vector<Held*> unabandoned_;  // About in the order of their making.
  std::size_t next_to_look_at_ = 0;
  std::size_t calls_ = 0;
  bool has_new_inputs_ = false;
};

}  // namespace dtr::checkpoint_tensor
