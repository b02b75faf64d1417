#pragma once

#include <c10/core/TensorImpl.h>
#include <c10/util/FunctionRef.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>
#include <typeinfo>
#include <unordered_set>
#include <vector>

#include "checkpoint_tensor/references.h"
#include "engine/graph.h"

namespace dtr::checkpoint_tensor {

class CheckpointStorage;

// Whoever evicts and recomputes a storage.
class StorageOwner {
 public:
  virtual ~StorageOwner() = default;
  // The program has dropped the storage.
  virtual void on_released(const locking::LockProof& lock, CheckpointStorage& storage) = 0;
  // Its address is about to leave the dispatcher; see Note [Access from outside the dispatcher].
  virtual void on_exposed(const locking::LockProof& lock, CheckpointStorage& storage) = 0;
};

// The unit of eviction. Eviction frees the buffer and keeps nbytes, so that views of an evicted
// tensor can be made and checked. Once it has no value it is a plain storage, for good unless it
// may return as an offloadable constant.
class CheckpointStorage final : public c10::StorageImpl {
 public:
  // Takes the buffer of `source`.
  CheckpointStorage(c10::StorageImpl& source, StorageOwner& owner);

  static CheckpointStorage* from(c10::StorageImpl* storage) {
    // Addresses, because comparing unequal types by name is slow, and this library alone has ours.
    const bool ours = storage != nullptr && &typeid(*storage) == &typeid(CheckpointStorage);
    return ours ? static_cast<CheckpointStorage*>(storage) : nullptr;
  }

  // Null unless the storage is ours and may be evicted. Without the lock that is only a hint.
  static CheckpointStorage* tracked(c10::StorageImpl* storage) {
    CheckpointStorage* ours = from(storage);
    return ours != nullptr && ours->value != nullptr ? ours : nullptr;
  }

  // Null unless it is tracked as an offloadable constant. REQUIRES: the lock is held.
  static CheckpointStorage* offloadable(c10::StorageImpl* storage) {
    CheckpointStorage* ours = tracked(storage);
    return ours != nullptr && ours->value.load()->is_offloadable() ? ours : nullptr;
  }
  // Null unless the storage is tracked or may be again, so that its tensors must be ours.
  static CheckpointStorage* guarded(c10::StorageImpl* storage) {
    CheckpointStorage* ours = from(storage);
    return ours != nullptr &&
                   (ours->value != nullptr || ours->becomes_offloadable != Offloadable::kNever)
               ? ours
               : nullptr;
  }

  bool stays_for_good() const { return kept_by_user || is_taken; }

  void release_resources() override;

  // Storages that are made after this call list their tensors, which costs each of those a little.
  static void list_tensors_from_now_on();
  void add_tensor(c10::TensorImpl& tensor);
  void remove_tensor(c10::TensorImpl& tensor);
  // False if it is known that Python has no tensor over it, which leaves autograd's saved ones.
  bool may_be_held_by_program() const;

  // See Note [Resisting accumulation]. REQUIRES for the first: it has no tensors yet.
  void resist_accumulation();
  // Calls `reveal` for each of its tensors, if it has been resisting.
  void stop_resisting_accumulation(c10::function_ref<void(c10::TensorImpl&)> reveal);
  bool resists_accumulation() const { return resists_accumulation_; }

  StorageOwner& owner;
  std::atomic<engine::Value*> value = nullptr;  // Changed under the lock.
  // The CheckpointTensorImpls over it. Any other holder can read it unseen, which forbids eviction.
  std::atomic<int> tensors = 0;
  // The running calls that were given it, and that need no help to read it.
  std::atomic<int> kernels = 0;
  // Its address has left the dispatcher, so it can be written unseen.
  bool exposed = false;
  bool kept_by_user = false;  // Through dtr::pin.
  bool is_taken = false;      // By an operator or a graph that goes on using it.
  // See Note [Gradients by rows]. 0 unless it is a gradient, and else 1 more than its inputs have.
  std::uint8_t gradient_depth = 0;
  // Where the call that is being prepared has listed it among its inputs. That spares a search if
  // it is passed twice. The place may be left from another call, so a user must check it.
  std::size_t input_hint = 0;

  // See Note [Offloadable constants].
  // Whether and when it becomes offloadable while it is plain.
  enum class Offloadable : std::uint8_t {
    kNever,
    kOnceRead,    // When an operator next reads it. A collective may be writing it until then.
    kAfterLoans,  // Each time that its loans end, as it is a model's state.
  };
  std::atomic<Offloadable> becomes_offloadable = Offloadable::kNever;
  bool is_offloaded_gradient = false;              // See Note [Gradients leave too].
  std::atomic<std::thread::id> offloading_thread;  // The one that set becomes_offloadable.
  // Other threads that have taken its address. An entry expires when its thread ends.
  std::vector<std::weak_ptr<void>> borrowing_threads;
  std::vector<const c10::TensorImpl*> converted;  // The ConvertedTensorImpls among `tensors`.

 private:
  struct TensorList {
    std::mutex mutex;
    std::unordered_set<c10::TensorImpl*> tensors;
  };
  std::unique_ptr<TensorList> listed_;
  std::atomic<bool> resists_accumulation_ = false;
};

// A reference that counts as one of the storage's tensors, as an unknown holder would forbid moving
// or evicting it. Null if the storage is gone. To be used under the lock.
class CountedReference {
 public:
  explicit CountedReference(const c10::weak_intrusive_ptr<CheckpointStorage>& weak)
      : storage_(weak.lock()) {
    if (storage_) ++storage_->tensors;
  }
  CountedReference(const CountedReference&) = delete;
  CountedReference& operator=(const CountedReference&) = delete;
  ~CountedReference() {
    if (!storage_) return;
    --storage_->tensors;
    drop_later(std::move(storage_));
  }

  CheckpointStorage* get() const { return storage_.get(); }

 private:
  c10::intrusive_ptr<CheckpointStorage> storage_;
};

}  // namespace dtr::checkpoint_tensor
