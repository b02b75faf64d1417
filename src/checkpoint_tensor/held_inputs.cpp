#include "checkpoint_tensor/held_inputs.h"

#include <ATen/MapAllocator.h>
#include <c10/util/hash.h>

#include <cstring>
#include <utility>

#include "checkpoint_tensor/checkpoint_tensor_impl.h"
#include "checkpoint_tensor/lock.h"
#include "checkpoint_tensor/recycled.h"
#include "checkpoint_tensor/write_watch.h"
#include "device/raw_tensor.h"
#include "device/storage_set.h"

namespace dtr::checkpoint_tensor {
namespace {

const char* address(const c10::Storage& storage) {
  return static_cast<const char*>(
      storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get());
}

device::StorageSet& lent() {
  static auto* const storages = new device::StorageSet;
  return *storages;
}

// Hashes a few words spread over host memory: enough to notice that it was refilled.
std::size_t sample(const c10::Storage& storage) {
  constexpr std::size_t kSamples = 8;
  const std::size_t size = storage.nbytes();
  const std::size_t width = std::min(size, sizeof(std::size_t));
  std::size_t hash = 0;
  if (!storage.device().is_cpu() || size == 0) return hash;
  for (std::size_t i = 0; i < kSamples; ++i) {
    std::size_t word = 0;
    std::memcpy(&word, address(storage) + (size - width) * i / (kSamples - 1), width);
    hash = c10::hash_combine(hash, word);
  }
  return hash;
}

}  // namespace

ByteRange ByteRange::viewed_by(const c10::TensorImpl& impl) {
  if (impl.numel() == 0) return {};
  std::int64_t last = impl.storage_offset();
  for (std::int64_t d = 0; d < impl.dim(); ++d) last += (impl.size(d) - 1) * impl.stride(d);
  const auto item = static_cast<Bytes>(impl.itemsize());
  return {impl.storage_offset() * item, (last + 1) * item};
}

bool has_left_its_base(const at::TensorBase& tensor) {
  return tensor.is_view() && peek_storage(*tensor.unsafeGetTensorImpl()) !=
                                 peek_storage(*tensor._base().unsafeGetTensorImpl());
}

class HeldInputs::Held final : public engine::Payload, public Recycled<Held> {
 public:
  Held(HeldInputs& owner, c10::Storage held)
      : owner(owner),
        storage(std::move(held)),
        bytes(static_cast<Bytes>(storage.nbytes())),
        checksum(sample(storage)) {
    owner.unabandoned_.push_back(this);
    owner.has_new_inputs_ = true;
  }
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;

  ~Held() override {
    unlist();
    let_go();
    owner.copied_bytes_ -= copied_bytes;
  }

  void unlist() {
    if (place == kUnlisted) return;
    std::vector<Held*>& list = owner.unabandoned_;
    list[place] = list.back();
    list[place]->place = place;
    list.pop_back();
    place = kUnlisted;
  }

  void let_go() {
    if (!storage) return;
    if (watched) stop_watching(*storage.unsafeGetStorageImpl());
    if (shared) owner.by_storage_.erase(storage.unsafeGetStorageImpl());
    Lock::drop_later(std::exchange(storage, {}));
  }

  bool is_intact() const {
    if (!storage) return true;
    if (std::cmp_less(storage.nbytes(), bytes)) return false;
    if (version.enabled() && version.current_version() != recorded_version) return false;
    return std::cmp_greater(storage.nbytes(), bytes) || sample(storage) == checksum;
  }

  static constexpr std::size_t kUnlisted = std::numeric_limits<std::size_t>::max();

  HeldInputs& owner;
  std::size_t place = owner.unabandoned_.size();
  c10::Storage storage;  // Null once the bytes are copied.
  Bytes bytes;
  std::size_t checksum;
  c10::VariableVersion version{c10::VariableVersion::DISABLED};
  std::uint32_t recorded_version = 0;
  bool shared = false;
  bool watched = false;
  c10::DataPtr copy;
  Bytes copied_bytes = 0;
  Bytes copy_origin = 0;  // Where the storage's first byte would be, from the start of `copy`.
};

HeldInputs::Held& HeldInputs::held(const engine::Value& value) {
  return static_cast<Held&>(*value.payload);
}

engine::Value* HeldInputs::find(const c10::StorageImpl* storage) const {
  const auto found = by_storage_.find(storage);
  return found == by_storage_.end() ? nullptr : found->second;
}

engine::Value& HeldInputs::hold(const at::TensorBase& input, bool shared) {
  const c10::TensorImpl& tensor = *input.unsafeGetTensorImpl();
  engine::Value& value =
      engine_.add_external(std::make_unique<Held>(*this, tensor.unsafe_storage()));
  if (shared) share(value);
  // Versions also move without a write, so they serve only where nothing better exists.
  if (!kCanWatchWrites && tensor.version_counter().enabled() && !has_left_its_base(input)) {
    held(value).version = tensor.version_counter();
    held(value).recorded_version = tensor.version_counter().current_version();
  }
  return value;
}

void HeldInputs::adopt(engine::Value& value, c10::Storage storage) {
  value.payload = std::make_unique<Held>(*this, std::move(storage));
  share(value);
}

void HeldInputs::share(engine::Value& value) {
  Held& input = held(value);
  by_storage_.emplace(input.storage.unsafeGetStorageImpl(), &value);
  input.shared = true;
  input.watched = watch_writes(*input.storage.unsafeGetStorageImpl());
}

void HeldInputs::look_for_abandoned() {
  const auto look_at = [&](std::size_t index) {
    if (index >= unabandoned_.size()) return;
    Held& input = *unabandoned_[index];
    if (input.storage && input.storage.use_count() > 1) return;
    abandoned_bytes_ += input.storage ? input.bytes : input.copied_bytes;
    input.unlist();
  };
  // An input is seldom dropped before the next one is read.
  constexpr std::size_t kNewest = 3;
  constexpr std::size_t kCallsBetweenLooks = 16;
  if (!std::exchange(has_new_inputs_, false) && ++calls_ % kCallsBetweenLooks != 0) return;
  for (std::size_t i = 1; i <= kNewest; ++i) look_at(unabandoned_.size() - i);
  if (++next_to_look_at_ >= unabandoned_.size()) next_to_look_at_ = 0;
  look_at(next_to_look_at_);
}

void HeldInputs::rewatch() {
  if (!any_watch_is_spent()) return;
  for (const c10::StorageImpl* storage : take_spent_watches(device_.id())) {
    if (const engine::Value* value = find(storage)) {
      watch_writes(*held(*value).storage.unsafeGetStorageImpl());
    }
  }
}

void HeldInputs::copy(engine::Value& value, ByteRange range) {
  Held& input = held(value);
  if (!input.is_intact()) return;  // Too late; a replay that needs it will say so.
  const auto [begin, end] = range;
  const char* source = device_.id().is_meta() ? nullptr : address(input.storage) + begin;
  const auto padding = reinterpret_cast<Bytes>(source) % device_.alignment();
  input.copy = device_.copy(source, end - begin, padding);
  input.copy_origin = padding - begin;
  input.copied_bytes = end - begin;
  copied_bytes_ += input.copied_bytes;
  input.let_go();
}

c10::Storage HeldInputs::view(const engine::Value& value, std::string_view reader) const {
  const Held& input = held(value);
  TORCH_CHECK(input.is_intact(), "torch_dtr cannot recompute a result of ", reader,
              ": one of its inputs has since been changed or freed without PyTorch's knowledge, "
              "through a raw pointer, by another process or by a thread outside the budget. Make "
              "a clone() of that tensor, call torch_dtr.pin() on it, and use it instead.");
  const char* copy = static_cast<const char*>(input.copy.get());
  const char* data = input.storage ? address(input.storage)
                                   : (copy == nullptr ? nullptr : copy + input.copy_origin);
  return device::borrow_storage(data, input.bytes, device_.id());
}

const c10::DataPtr& HeldInputs::buffer(const engine::Value& value) {
  const Held& input = held(value);
  return input.storage ? input.storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks()
                       : input.copy;
}

Bytes HeldInputs::bytes_of(const engine::Value& value) { return held(value).bytes; }

const c10::Storage& HeldInputs::storage_of(const engine::Value& value) {
  return held(value).storage;
}

Bytes HeldInputs::bytes_held_for_history(const engine::Value& value) {
  const Held& input = held(value);
  if (!input.storage) return input.copied_bytes;
  return input.storage.use_count() == 1 ? input.bytes : 0;
}

bool HeldInputs::is_exposed(const at::TensorBase& tensor) const {
  c10::StorageImpl* storage = peek_storage(*tensor.unsafeGetTensorImpl());
  if (const auto* ours = CheckpointStorage::from(storage); ours != nullptr && ours->exposed) {
    return true;
  }
  const c10::DataPtr& data = storage->_mutable_data_ptr_no_checks();
  // Borrowing memory, or lending it to NumPy, makes a storage unresizable. share_memory_() only
  // takes its allocator away.
  const bool borrowed = storage->allocator() == nullptr ||
                        (!storage->resizable() && !storage->allocator()->is_simple_data_ptr(data));
  if (!borrowed) {
    if (lent().contains(storage)) return true;
    if (storage->resizable()) return false;
    // An array that still exists is a holder that we cannot account for. Once the storage is held
    // there was none, and the further holders are views that autograd has saved.
    return find(storage) == nullptr && holders(*storage) > (tensor.is_view() ? 2 : 1);
  }
  // Loaded weights are often borrowed or privately mapped, but nothing writes them that way, and
  // copies would double them.
  const auto* mapping = at::MapAllocator::fromDataPtr(data);
  constexpr int kShared = at::ALLOCATOR_MAPPED_SHARED | at::ALLOCATOR_MAPPED_SHAREDMEM;
  if (mapping != nullptr) return (mapping->flags() & kShared) != 0;
  if (storage->resizable()) return true;  // Shared through the file system.
  return !tensor.requires_grad() || !(tensor.is_view() ? tensor._base() : tensor).is_leaf();
}

void HeldInputs::note_lent(const c10::Storage& storage) {
  lent().insert(*storage.unsafeGetStorageImpl());
}

}  // namespace dtr::checkpoint_tensor
