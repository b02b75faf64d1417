// Note [Offloadable constants]
// What cannot be recomputed can still be offloaded, as long as we see every use of it. So under a
// scope that offloads, it gets a checkpoint storage whose value has no producer:
//
//     dtr.offload(model)   # Each weight keeps its identity, and changes its class and storage.
//     w.sub_(g)            # What was computed from w is kept first. w's copy is discarded.
//     print(w)             # A loan: w is fetched, and is a plain tensor for now.
//     model(x)             # The next forward pass, update or budget ends the loan.
//     w.data_ptr()         # Nobody knows how long this is used, so the loan never ends.
//
// Results that cannot be replayed become such constants too, but stay plain once they are exposed.
// One that another thread or stream may still be writing, as a collective's, waits until an
// operator reads it: by then the program itself must have waited.
#pragma once

#include "runtime/history/roles.h"
#include "runtime/offloading/allowed_tensors.h"
#include "runtime/offloading/loans.h"

namespace dtr::runtime {

// Turns one device's plain storages into offloadable constants. Members may free the lock.
class Offloadables {
 public:
  using Tensors = std::span<c10::TensorImpl* const>;
  using WeakStorage = c10::weak_intrusive_ptr<CheckpointStorage>;

  Offloadables(const engine::Engine& engine, Ledger& ledger, device::Device& device,
               checkpoint_tensor::Exposures& exposures, const RunningKernels& kernels, Roles& roles,
               AllowedTensors& allowed, TrackedStorages& storages, Limiter& limiter,
               Offloader& offloader, Loans& loans)
      : engine_(engine), ledger_(ledger), device_(device), exposures_(exposures), kernels_(kernels),
        roles_(roles), allowed_(allowed), storages_(storages), limiter_(limiter),
        offloader_(offloader), loans_(loans) {}

  // Converts all allowed tensors that are plain, which ends their loans and their gradients'.
  void convert_all_allowed();
  // Converts their other gradients too. The caller must know that no collective is using one.
  // With `is_chosen`, only those.
  void convert_gradients(c10::function_ref<bool(const c10::TensorImpl*)> is_chosen = {});
  // The allowed tensors that need a gradient.
  struct Trained {
    ska::flat_hash_set<std::int64_t> sizes;  // In elements.
    Bytes bytes = 0;
    Bytes largest_bytes = 0;
  };
  Trained survey_trained();
  // As convert_all_allowed, for these, which have just been allowed.
  void convert_allowed(Tensors tensors);
  // False if it is known that no allowed tensor is plain.
  bool may_have_plain_ones() const { return may_have_plain_ones_; }
  // Call when an offloadable storage turns plain.
  void on_turned_plain() { may_have_plain_ones_ = true; }
  // Call before an allowed tensor or its gradient gets another storage, as by `weight.data = ...`.
  void on_new_data(const c10::TensorImpl& tensor);
  // Converts the tensors that have got one since the last call of this.
  void convert_new_data();
  // The bytes that were allowed and are plain, by what keeps them so.
  struct LeftPlain {
    Bytes for_good = 0;
    Bytes by_threads = 0;
    Bytes shared = 0;
    Bytes addressed = 0;
    Bytes until_loans_end = 0;
  };
  LeftPlain count_left_plain() const;

  // Each makes a result offloadable, unless others may be using its storage.
  void convert(CheckpointStorage& storage);
  void convert_living(const std::vector<WeakStorage>& storages);
  void convert_in_place(c10::TensorImpl& tensor);

 private:
  CheckpointStorage* convert_storage_of(Tensors tensors);
  bool is_shared(c10::StorageImpl& storage, Tensors tensors) const;
  bool is_used_only_through(c10::StorageImpl& storage, Tensors tensors) const;
  bool take_into_own_memory(c10::StorageImpl& storage, Tensors tensors);
  void add_constant(CheckpointStorage& storage,
                    std::shared_ptr<transfer::Copy> only_copy = nullptr);

  const engine::Engine& engine_;
  Ledger& ledger_;
  device::Device& device_;
  checkpoint_tensor::Exposures& exposures_;
  const RunningKernels& kernels_;
  Roles& roles_;
  AllowedTensors& allowed_;
  TrackedStorages& storages_;
  Limiter& limiter_;
  Offloader& offloader_;
  Loans& loans_;
  bool may_have_plain_ones_ = true;
  // Not weak references, which torch.utils.swap_tensors refuses.
  ska::flat_hash_set<const c10::TensorImpl*> with_new_data_;
};

}  // namespace dtr::runtime
