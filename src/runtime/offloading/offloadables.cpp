#include "runtime/offloading/offloadables.h"

#include <algorithm>
#include <cstring>

#include "checkpoint_tensor/checkpoint_tensor_impl.h"
#include "device/cpu.h"
#include "device/raw_tensor.h"
#include "runtime/offloading/mapped_files.h"
#include "transfer/folder.h"

namespace dtr::runtime {
namespace {

using checkpoint_tensor::holders;
using checkpoint_tensor::peek_storage;
using checkpoint_tensor::reference_to;
using Offloadable = CheckpointStorage::Offloadable;
using TensorPointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

// For a storage that stays as it is. Throws as a fetch does.
void check_if_mapped(c10::StorageImpl& storage) {
  if (const auto damaged = transfer::find_damaged_copy(storage._mutable_data_ptr_no_checks()))
    damaged->view_on_host();
}

// The buffer may be the last to hold a storage that Python knows.
void drop_later(c10::DataPtr buffer) {
  locking::drop_later(new c10::DataPtr(std::move(buffer)),
                      [](void* old) { delete static_cast<c10::DataPtr*>(old); });
}

// Strong references to weak tensors. Making one frees the lock, as it may take the GIL.
class HeldTensors {
 public:
  explicit HeldTensors(std::vector<AllowedTensors::Weak> weak) : weak_(std::move(weak)) {
    if (weak_.empty()) return;
    const locking::Unlocked unlocked;
    for (const AllowedTensors::Weak& tensor : weak_) {
      if (TensorPointer strong = tensor.lock())
        alive_.push_back(references_.emplace_back(std::move(strong)).get());
    }
  }
  HeldTensors(const HeldTensors&) = delete;
  HeldTensors& operator=(const HeldTensors&) = delete;
  ~HeldTensors() {
    for (TensorPointer& tensor : references_) checkpoint_tensor::drop_later(std::move(tensor));
  }

  const std::vector<c10::TensorImpl*>& alive() const { return alive_; }

  // Frees the lock too. Without the GIL, another thread's zero_grad() could free one meanwhile.
  std::vector<c10::TensorImpl*> hold_gradients() {
    std::vector<c10::TensorImpl*> gradients;
    if (alive_.empty()) return gradients;
    const locking::Unlocked unlocked;
    locking::run_with_gil([&] {
      for (const c10::TensorImpl* tensor : alive_) {
        if (tensor->requires_grad() && tensor->grad().defined())
          gradients.push_back(references_.emplace_back(tensor->grad().getIntrusivePtr()).get());
      }
    });
    return gradients;
  }

 private:
  std::vector<AllowedTensors::Weak> weak_;
  std::vector<TensorPointer> references_;
  std::vector<c10::TensorImpl*> alive_;
};

}  // namespace

void Offloadables::on_new_data(const c10::TensorImpl& tensor) {
  on_turned_plain();
  if (engine_.link().is_open()) with_new_data_.insert(&tensor);
}

void Offloadables::convert_new_data() {
  if (with_new_data_.empty()) return;
  std::vector<AllowedTensors::Weak> tensors;
  std::ranges::copy_if(allowed_.list(), std::back_inserter(tensors), [&](const auto& tensor) {
    return with_new_data_.count(tensor._unsafe_get_target()) != 0;
  });
  const auto renewed = std::exchange(with_new_data_, {});
  const bool has_gradients = tensors.size() < renewed.size();
  convert_allowed(HeldTensors(std::move(tensors)).alive());
  if (has_gradients) convert_gradients([&](const auto* one) { return renewed.count(one) != 0; });
}

void Offloadables::convert_all_allowed() {
  if (!engine_.link().is_open()) return;
  HeldTensors held(allowed_.list());
  std::vector<c10::TensorImpl*> tensors = held.alive();
  std::ranges::copy_if(
      held.hold_gradients(), std::back_inserter(tensors), [](const c10::TensorImpl* one) {
        const CheckpointStorage* storage = CheckpointStorage::from(peek_storage(*one));
        return storage != nullptr && storage->is_offloaded_gradient;
      });
  may_have_plain_ones_ = false;
  with_new_data_.clear();
  loans_.on_loans_ended();
  try {
    convert_allowed(tensors);
  } catch (...) {
    may_have_plain_ones_ = true;
    throw;
  }
}

void Offloadables::convert_gradients(c10::function_ref<bool(const c10::TensorImpl*)> is_chosen) {
  if (!engine_.link().is_open()) return;
  HeldTensors held(allowed_.list());
  std::vector<c10::TensorImpl*> gradients = held.hold_gradients();
  if (is_chosen) std::erase_if(gradients, std::not_fn(is_chosen));
  convert_allowed(gradients);
  for (const c10::TensorImpl* gradient : gradients) {
    if (CheckpointStorage* storage = CheckpointStorage::tracked(peek_storage(*gradient)))
      storage->is_offloaded_gradient = true;
  }
}

Offloadables::Trained Offloadables::survey_trained() {
  Trained trained;
  if (!engine_.link().is_open()) return trained;
  const HeldTensors held(allowed_.list());
  for (const c10::TensorImpl* tensor : held.alive()) {
    if (!tensor->requires_grad() || tensor->has_symbolic_sizes_strides()) continue;
    const Bytes bytes = tensor->numel_default() * static_cast<Bytes>(tensor->itemsize());
    trained.sizes.insert(tensor->numel_default());
    trained.bytes += bytes;
    trained.largest_bytes = std::max(trained.largest_bytes, bytes);
  }
  return trained;
}

void Offloadables::convert_allowed(Tensors tensors) {
  if (!engine_.link().is_open() || device_.is_capturing()) return;
  std::vector<std::vector<c10::TensorImpl*>> groups;  // Of those that share a storage.
  ska::flat_hash_map<const c10::StorageImpl*, std::size_t> places;
  for (c10::TensorImpl* tensor : tensors) {
    if (!is_worth_offloading(*tensor) || peek_storage(*tensor)->device() != device_.id()) continue;
    const auto [place, is_new] = places.emplace(peek_storage(*tensor), groups.size());
    if (is_new) groups.emplace_back();
    if (std::ranges::count(groups[place->second], tensor) == 0)
      groups[place->second].push_back(tensor);
  }
  for (const auto& group : groups) {
    CheckpointStorage* storage = CheckpointStorage::from(peek_storage(*group.front()));
    if (storage != nullptr && storage->stays_for_good()) {
      check_if_mapped(*storage);
      continue;
    }
    const engine::Value* value = storage != nullptr ? storage->value.load() : nullptr;
    if (value == nullptr || !value->is_offloadable() || value->is_anchored()) {
      if (value != nullptr) storages_.keep(*storage);
      storage = convert_storage_of(group);
    }
    if (storage == nullptr) {
      may_have_plain_ones_ = true;
      continue;
    }
    storage->becomes_offloadable = Offloadable::kAfterLoans;
    storage->offloading_thread = std::this_thread::get_id();
    limiter_.shrink_to(engine_.limit());
  }
}

Offloadables::LeftPlain Offloadables::count_left_plain() const {
  ska::flat_hash_map<c10::StorageImpl*, std::vector<c10::TensorImpl*>> users;
  for (const AllowedTensors::Weak& tensor : allowed_.list()) {
    const bool has_memory = !tensor.expired() && is_worth_offloading(*tensor._unsafe_get_target());
    c10::StorageImpl* storage = has_memory ? peek_storage(*tensor._unsafe_get_target()) : nullptr;
    if (storage != nullptr && storage->device() == device_.id() &&
        CheckpointStorage::tracked(storage) == nullptr) {
      users[storage].push_back(tensor._unsafe_get_target());
    }
  }
  LeftPlain left;
  for (const auto& [storage, tensors] : users) {
    const CheckpointStorage* ours = CheckpointStorage::from(storage);
    const auto bytes = static_cast<Bytes>(storage->nbytes());
    if ((ours != nullptr && ours->stays_for_good()) || device_.is_written_by_graph(*storage)) {
      left.for_good += bytes;
    } else if (ours != nullptr && is_borrowed_by_another_thread(*ours)) {
      left.by_threads += bytes;
    } else if (is_shared(*storage, tensors)) {
      left.shared += bytes;
    } else if (exposures_.addressed.contains(storage)) {
      left.addressed += bytes;
    } else {
      left.until_loans_end += bytes;
    }
  }
  return left;
}

// Null if the storage must stay plain.
CheckpointStorage* Offloadables::convert_storage_of(Tensors tensors) {
  c10::StorageImpl& old = *peek_storage(*tensors.front());
  // During a wait for a disk, another thread may give the tensors another storage and drop this.
  const auto keeps_address = checkpoint_tensor::weak_reference_to(old);
  // If it is a mapping of a damaged file, it goes back to being offloaded, so that every use of it
  // fails. Whoever has its address has nothing left to lose.
  auto damaged = transfer::find_damaged_copy(old._mutable_data_ptr_no_checks());
  if (damaged) exposures_.addressed.erase(&old);
  if (!is_used_only_through(old, tensors)) {
    if (damaged) damaged->view_on_host();  // Throws.
    return nullptr;
  }
  if (!damaged && !take_into_own_memory(old, tensors)) return nullptr;
  c10::intrusive_ptr<CheckpointStorage> made;
  CheckpointStorage* storage = CheckpointStorage::from(&old);
  if (storage == nullptr) {
    checkpoint_tensor::drop_later(reference_to(old));
    made = c10::make_intrusive<CheckpointStorage>(old, storages_);
    storage = made.get();
    roles_.move(old, *storage);
  }
  for (c10::TensorImpl* tensor : tensors)
    checkpoint_tensor::ConvertedTensorImpl::convert(*tensor).attach(*storage);
  storage->exposed = false;
  add_constant(*storage, std::move(damaged));
  return storage;
}

// `tensors` may be left out if they are guarded.
bool Offloadables::is_used_only_through(c10::StorageImpl& storage, Tensors tensors) const {
  const auto lies_in_it = [&](c10::TensorImpl* tensor) {
    return peek_storage(*tensor) == &storage;
  };
  if (!std::ranges::all_of(tensors, lies_in_it) || kernels_.is_using(storage) ||
      device_.is_written_by_graph(storage) || is_shared(storage, tensors) ||
      exposures_.addressed.contains(&storage)) {
    return false;
  }
  const CheckpointStorage* ours = CheckpointStorage::from(&storage);
  return ours == nullptr || (ours->value == nullptr && !ours->stays_for_good() &&
                             !is_borrowed_by_another_thread(*ours));
}

// Copies a storage that lies in a file. False for one that lies in somebody else's memory. Making
// room may let another thread in, so the storage's users are checked again after that.
bool Offloadables::take_into_own_memory(c10::StorageImpl& storage, Tensors tensors) {
  c10::DataPtr& buffer = storage._mutable_data_ptr_no_checks();
  const auto bytes = static_cast<Bytes>(storage.nbytes());
  const bool is_mapped = is_mapped_from_a_file(storage);
  if (device_.has_allocated(buffer)) return true;
  if (!limiter_.try_to_make_room(bytes) || !is_used_only_through(storage, tensors)) return false;
  if (!is_mapped) {
    device_.notice(storage);
    return device_.has_allocated(buffer) && is_used_only_through(storage, tensors);
  }
  const Bytes padding = reinterpret_cast<Bytes>(buffer.get()) % device_.alignment();
  read_into_cache(buffer.get(), bytes);
  c10::DataPtr copy = device::skip(device_.make_buffer(padding + bytes), padding);
  if (!is_used_only_through(storage, tensors)) return false;
  std::memcpy(copy.get(), buffer.get(), bytes);
  page_out(buffer.get(), bytes);
  device_.forget(storage);
  drop_later(std::exchange(buffer, std::move(copy)));
  storage.set_allocator(&device::cpu_allocator());
  if (CheckpointStorage::from(&storage) == nullptr) storage.set_resizable(true);
  return true;
}

void Offloadables::add_constant(CheckpointStorage& storage,
                                std::shared_ptr<transfer::Copy> only_copy) {
  storage.borrowing_threads.clear();
  auto slot = std::make_unique<Slot>(storage, std::nullopt);
  slot->padding = reinterpret_cast<Bytes>(slot->buffer().get()) % device_.alignment();
  const auto bytes = static_cast<Bytes>(storage.nbytes());
  if (only_copy) {
    device_.forget(storage);
    drop_later(std::exchange(slot->buffer(), c10::DataPtr(nullptr, storage.device())));
    slot->copy = std::move(only_copy);
    storage.value = &ledger_.add_offloadable(bytes, std::move(slot), engine::Placement::kOffloaded);
    return;
  }
  storage.value = &ledger_.add_offloadable(bytes, std::move(slot), engine::Placement::kResident);
  offloader_.pass_to_stream(*storage.value, device_.current_stream());
}

void Offloadables::convert(CheckpointStorage& storage) {
  if (!engine_.link().is_open() || storage.exposed || !is_used_only_through(storage, {}) ||
      !device_.has_allocated(storage._mutable_data_ptr_no_checks())) {
    return;
  }
  if (storage.becomes_offloadable == Offloadable::kOnceRead)
    storage.becomes_offloadable = Offloadable::kNever;
  add_constant(storage);
}

void Offloadables::convert_living(const std::vector<WeakStorage>& storages) {
  for (const WeakStorage& weak : storages) {
    const checkpoint_tensor::CountedReference reference(weak);
    if (reference.get() != nullptr) convert(*reference.get());
  }
  locking::catch_up();
}

void Offloadables::convert_in_place(c10::TensorImpl& tensor) {
  if (is_worth_offloading(tensor)) convert_storage_of(std::array{&tensor});
}

// Whether anything but these tensors can reach the bytes. Guarded tensors may be left out.
bool Offloadables::is_shared(c10::StorageImpl& storage, Tensors tensors) const {
  if (exposures_.exposed.contains(&storage)) return true;
  const CheckpointStorage* ours = CheckpointStorage::from(&storage);
  if (ours == nullptr)
    return &typeid(storage) != &typeid(c10::StorageImpl) || holders(storage) != tensors.size();
  if (holders(storage) == tensors.size()) return false;
  // numpy() makes a storage unresizable, and its array holds a tensor that looks like any other.
  if (!storage.resizable()) return true;
  const auto newcomers = std::ranges::count_if(tensors, [&](const c10::TensorImpl* tensor) {
    using checkpoint_tensor::GuardedTensorImpl;
    return !GuardedTensorImpl::is(*tensor) ||
           !static_cast<const GuardedTensorImpl*>(tensor)->is_attached_to(*ours);
  });
  return std::cmp_greater(holders(storage), ours->tensors.load() + newcomers);
}

}  // namespace dtr::runtime
