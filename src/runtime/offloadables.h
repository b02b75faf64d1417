// Note [Offloadable constants]
// What cannot be recomputed can still be offloaded, as long as we see every use of it. So under a
// scope that offloads, it gets a checkpoint storage whose value has no producer:
//
//     dtr.offload(model)   # Each weight keeps its identity, and changes its class and storage.
//     w.sub_(g)            # What was computed from w is kept first. w's copy is discarded.
//     w.data_ptr()         # A loan: w is fetched, and is a plain tensor for now.
//     model(x)             # The next forward pass, update or budget ends the loan.
//
// Results that cannot be replayed become such constants too, but stay plain once they are exposed.
// One that another thread or stream may still be writing, as a collective's, waits until an
// operator reads it: by then the program itself must have waited.
#pragma once

#include <c10/core/TensorImpl.h>

#include <memory>
#include <span>
#include <vector>

#include "checkpoint_tensor/checkpoint_storage.h"
#include "transfer/destination.h"

namespace dtr::runtime {

class Runtime;
using checkpoint_tensor::CheckpointStorage;
using engine::Bytes;

// One device's. Members need the lock.
class Offloadables {
 public:
  using Tensors = std::span<c10::TensorImpl* const>;

  explicit Offloadables(Runtime& runtime) : runtime_(runtime) {}

  // The user lets scopes on any device offload these, for as long as they exist. May free the lock.
  static void allow(Tensors tensors);
  // Takes that back, though the storage stays as it is. Returns whether the tensor was allowed.
  static bool disallow(const c10::TensorImpl& tensor);
  // For a tensor that is about to get another storage. Needs no lock.
  static void before_new_data(const c10::TensorImpl& tensor);
  // Takes up all that were allowed and are plain, which ends their loans. May free the lock.
  void adopt_allowed();
  // Whether that could do anything. Needs no lock.
  bool has_plain_ones() const { return has_plain_ones_; }
  // The bytes that were allowed and are plain, by what keeps them so.
  struct LeftPlain {
    Bytes for_good = 0;
    Bytes by_threads = 0;
    Bytes shared = 0;
    Bytes until_loans_end = 0;
  };
  LeftPlain count_left_plain() const;

  // For results. Both do nothing if others may be using the storage.
  void adopt(CheckpointStorage& storage);
  void adopt_in_place(c10::TensorImpl& tensor);
  void adopt_once_read(CheckpointStorage& storage);
  bool has_ever_put_one_off() const { return has_ever_put_one_off_; }

  // For a storage whose address is about to leave the dispatcher. False if it is none of ours.
  bool lend(CheckpointStorage& storage);
  void on_turned_plain() { has_plain_ones_ = true; }
  // The constant's bytes on the host, without a fetch. Null unless it is stored, or can be.
  c10::DataPtr view_on_host(CheckpointStorage& storage);

  bool expects_optimizer_state = false;  // Of the update that is running.

 private:
  void adopt_allowed(Tensors tensors);
  CheckpointStorage* adopt_storage_of(Tensors tensors);
  bool is_used_only_through(c10::StorageImpl& storage, Tensors tensors);
  bool take_into_own_memory(c10::StorageImpl& storage);
  void add_constant(CheckpointStorage& storage,
                    std::shared_ptr<transfer::Copy> only_copy = nullptr);
  bool should_map(const engine::Value& value) const;

  Runtime& runtime_;
  std::atomic<bool> has_plain_ones_ = true;
  bool has_ever_put_one_off_ = false;
  Bytes lent_bytes_ = 0;  // That take memory, since loans were last ended.
};

}  // namespace dtr::runtime
