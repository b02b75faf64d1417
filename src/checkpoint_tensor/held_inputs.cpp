#include "checkpoint_tensor/held_inputs.h"

#include <c10/util/hash.h>

#include <cstring>
#include <thread>
#include <utility>

#include "checkpoint_tensor/checkpoint_tensor_impl.h"
#include "checkpoint_tensor/digest.h"
#include "checkpoint_tensor/fingerprint.h"
#include "checkpoint_tensor/recycled.h"
#include "checkpoint_tensor/write_watch.h"
#include "device/raw_tensor.h"
#include "engine/contract.h"

namespace dtr::checkpoint_tensor {
namespace {

const char* address(const c10::Storage& storage) {
  return static_cast<const char*>(
      storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get());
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

// Of its first bytes. 0 on an accelerator, where it would make the host wait.
std::size_t digest_on_host(const c10::Storage& storage, std::size_t bytes) {
  return storage.device().is_cpu() ? digest({address(storage), bytes}) : 0;
}

}  // namespace

void throw_changed_unseen(std::string_view reader, bool is_late) {
  TORCH_CHECK(false, is_late ? "torch_dtr has wrongly recomputed" : "torch_dtr cannot recompute",
              " a result of ", reader,
              ": one of its inputs has since been changed or freed without PyTorch's knowledge, "
              "through a raw pointer, a mapped file, a CUDA graph, or another thread or process. ",
              is_late ? "Discard what has been computed from it; if an optimizer has stepped "
                        "since, load your last saved weights. "
                      : "",
              "Run the step again, which will copy that input; or use a clone() of it that you "
              "have passed to torch_dtr.pin().");
}

class HeldInputs::Held final : public engine::Payload, public Recycled<Held> {
 public:
  Held(HeldInputs& owner, c10::Storage held)
      : owner(owner), storage(std::move(held)), bytes(static_cast<Bytes>(storage.nbytes())),
        checksum(sample(storage)) {
    owner.unabandoned_.push_back(this);
    owner.has_new_inputs_ = true;
  }

  ~Held() override {
    unlist();
    end_suspension();
    let_go();
    owner.copied_bytes_ -= copied.size();
    owner.abandoned_bytes_ -= abandoned_bytes;
    if (copy_of != nullptr) owner.last_copies_.erase(copy_of);
  }

  c10::StorageImpl* impl() const { return storage.unsafeGetStorageImpl(); }

  void unlist() {
    if (place == kUnlisted) return;
    std::vector<Held*>& list = owner.unabandoned_;
    list[place] = list.back();
    list[place]->place = place;
    list.pop_back();
    place = kUnlisted;
  }

  void stop_being_findable() {
    if (std::exchange(watched, false)) stop_watching(*impl());
    if (std::exchange(findable, false)) owner.in_place_.erase(impl());
  }

  void stop_waiting() {
    if (const auto* awaited = std::exchange(suspension->awaited, nullptr))
      owner.waiting_.erase(awaited);
  }

  void end_suspension() {
    if (!suspension) return;
    stop_waiting();
    for (const std::uint64_t op : suspension->dependents) {
      if (--owner.blocked_[op] == 0) owner.blocked_.erase(op);
    }
    suspension.reset();
  }

  void let_go() {
    if (!storage) return;
    stop_being_findable();
    drop_safely(std::exchange(storage, {}));
  }

  std::string_view copied_bytes() const {
    return {static_cast<const char*>(copy.get()) + padding,
            static_cast<std::size_t>(copied.size())};
  }

  static constexpr std::size_t kUnlisted = std::numeric_limits<std::size_t>::max();

  HeldInputs& owner;
  std::size_t place = owner.unabandoned_.size();
  c10::Storage storage;  // Null once the bytes are copied.
  Bytes bytes;
  std::size_t checksum;
  // Of a kept value that cannot be watched. Its earlier readers have no fingerprints of it.
  std::optional<std::size_t> full_digest;
  std::optional<FileStamp> file = stamp_of_mapped_file(*impl());
  c10::VariableVersion version{c10::VariableVersion::DISABLED};
  std::uint32_t recorded_version = 0;
  std::thread::id reader = std::this_thread::get_id();
  bool findable = false;
  bool watched = false;
  bool is_lost = false;
  bool is_trained_leaf = false;
  Bytes abandoned_bytes = 0;
  struct Suspension {
    const c10::StorageImpl* awaited;  // Null once it has been filled again.
    std::vector<std::uint64_t> dependents;
    std::size_t digest;  // Only this shows a write to another rank's shard.
  };
  std::unique_ptr<Suspension> suspension;

  c10::DataPtr copy;
  ByteRange copied;
  Bytes padding = 0;                          // Before the copied bytes, to keep their alignment.
  const c10::StorageImpl* copy_of = nullptr;  // Its key in last_copies_, if it is there.
};

HeldInputs::Held& HeldInputs::held(const engine::Value& value) {
  return static_cast<Held&>(*value.payload);
}

bool HeldInputs::is_intact(const Held& input) const {
  if (!input.storage) return true;
  const auto bytes = static_cast<Bytes>(input.storage.nbytes());
  if (input.is_lost || bytes < input.bytes) return false;
  if (input.file && has_been_rewritten(*input.impl(), *input.file)) return false;
  const bool same_version =
      !input.version.enabled() || input.version.current_version() == input.recorded_version;
  return (same_version && (bytes > input.bytes || sample(input.storage) == input.checksum)) ||
         raced_.contains(input.impl());
}

bool HeldInputs::is_exposed(const at::TensorBase& tensor, bool may_be_a_weight) const {
  const bool is_held = find(peek_storage(tensor)) != nullptr;
  return exposures_.is_exposed(tensor, is_held, may_be_a_weight);
}

engine::Value* HeldInputs::find(const c10::StorageImpl* storage) const {
  const auto found = in_place_.find(storage);
  return found == in_place_.end() ? nullptr : found->second;
}

engine::Value* HeldInputs::find_intact(const c10::StorageImpl* storage) {
  engine::Value* value = find(storage);
  if (value == nullptr || is_intact(held(*value))) return value;
  // Who wrote it once may do so again.
  exposures_.exposed.insert(*held(*value).impl());
  held(*value).stop_being_findable();
  return nullptr;
}

engine::Value* HeldInputs::find_copy(c10::StorageImpl& storage, ByteRange range) const {
  const auto found = last_copies_.find(&storage);
  if (found == last_copies_.end()) return nullptr;
  const Held& input = held(*found->second);
  const std::string_view bytes = range.bytes_in(storage);
  const bool same = input.copied == range && std::cmp_equal(input.bytes, storage.nbytes()) &&
                    input.padding == reinterpret_cast<Bytes>(bytes.data()) % device_.alignment() &&
                    input.copied_bytes() == bytes;
  return same ? found->second : nullptr;
}

engine::Value& HeldInputs::hold_to_copy(const at::TensorBase& tensor) {
  return engine_.add_external(
      std::make_unique<Held>(*this, tensor.unsafeGetTensorImpl()->unsafe_storage()));
}

engine::Value& HeldInputs::hold_in_place(const at::TensorBase& tensor) {
  engine::Value& value = hold_to_copy(tensor);
  make_findable(value);
  held(value).is_trained_leaf = is_trained_leaf(tensor);
  // Versions also move without a write, so they serve only where nothing better exists. A small
  // storage always has a fingerprint of all that is read.
  const c10::VariableVersion& version = tensor.unsafeGetTensorImpl()->version_counter();
  if (!kCanWatchWrites && version.enabled() && !has_left_its_base(tensor) &&
      held(value).bytes > Coverage::kMostCopied) {
    held(value).version = version;
    held(value).recorded_version = version.current_version();
  }
  return value;
}

void HeldInputs::hold_kept(engine::Value& value, c10::Storage storage) {
  value.payload = std::make_unique<Held>(*this, std::move(storage));
  make_findable(value);
  Held& input = held(value);
  if (!input.watched && device_.id().is_cpu() && !value.consumers.empty())
    input.full_digest = digest_on_host(input.storage, input.bytes);
}

void HeldInputs::make_findable(engine::Value& value) {
  Held& input = held(value);
  input.findable = in_place_.emplace(input.impl(), &value).second;
  DTR_REQUIRE(input.findable);
  input.watched = watch_writes(*input.impl());
}

void HeldInputs::note_writer(const engine::Value& value) {
  const Held& input = held(value);
  if (input.reader != std::this_thread::get_id()) raced_.insert(*input.impl());
}

void HeldInputs::note_lost(const c10::StorageImpl* storage) {
  if (const engine::Value* value = find(storage)) held(*value).is_lost = true;
}

void HeldInputs::note_changed_unseen(c10::StorageImpl& storage) {
  note_lost(&storage);
  exposures_.exposed.insert(storage);
}

void HeldInputs::suspend(engine::Value& value, std::vector<std::uint64_t> dependents) {
  Held& input = held(value);
  DTR_REQUIRE(input.findable);
  const bool is_first = waiting_.emplace(input.impl(), &value).second;
  DTR_REQUIRE(is_first);
  for (const std::uint64_t op : dependents) ++blocked_[op];
  input.suspension = std::make_unique<Held::Suspension>(Held::Suspension{
      input.impl(), std::move(dependents), digest_on_host(input.storage, input.storage.nbytes())});
  input.stop_being_findable();
}

engine::Value* HeldInputs::find_waiting(const c10::StorageImpl* storage) const {
  const auto found = waiting_.find(storage);
  return found == waiting_.end() ? nullptr : found->second;
}

bool HeldInputs::resume(engine::Value& value, bool may_be_the_same) {
  Held& input = held(value);
  DTR_REQUIRE(input.suspension);
  if (input.version.enabled()) input.recorded_version = input.version.current_version();
  input.stop_waiting();
  if (digest_on_host(input.storage, input.storage.nbytes()) != input.suspension->digest ||
      !may_be_the_same || !is_intact(input) || find(input.impl()) != nullptr) {
    return false;
  }
  input.end_suspension();
  make_findable(value);
  return true;
}

void HeldInputs::look_at(std::size_t index) {
  if (index >= unabandoned_.size()) return;
  Held& input = *unabandoned_[index];
  if (input.storage && holders(*input.impl()) > 1) return;
  input.abandoned_bytes = input.storage ? input.bytes : input.copied.size();
  abandoned_bytes_ += input.abandoned_bytes;
  bytes_ever_abandoned_ += input.abandoned_bytes;
  input.unlist();
}

void HeldInputs::look_for_abandoned(bool now) {
  // An input is seldom dropped before the next one is read.
  constexpr std::size_t kNewest = 3;
  constexpr std::size_t kCallsBetweenLooks = 16;
  if (!std::exchange(has_new_inputs_, false) && !now && ++calls_ % kCallsBetweenLooks != 0) return;
  for (std::size_t i = 1; i <= kNewest; ++i) look_at(unabandoned_.size() - i);
  if (++next_to_look_at_ >= unabandoned_.size()) next_to_look_at_ = 0;
  look_at(next_to_look_at_);
}

Bytes HeldInputs::count_abandoned() {
  for (std::size_t index = unabandoned_.size(); index > 0; --index) look_at(index - 1);
  return abandoned_bytes_;
}

void HeldInputs::rewatch() {
  for (const c10::StorageImpl* storage : take_spent_watches(device_.id())) {
    if (const engine::Value* value = find(storage)) {
      watch_writes(*held(*value).impl());
    }
  }
}

void HeldInputs::copy(engine::Value& value, ByteRange range) {
  Held& input = held(value);
  DTR_REQUIRE(input.storage);
  const char* source = device_.id().is_meta() ? nullptr : address(input.storage) + range.begin;
  const Bytes padding = reinterpret_cast<Bytes>(source) % device_.alignment();
  const engine::Residency::KeepAlive alive(engine_.residency(), value);
  c10::DataPtr copy = device_.copy(source, range.size(), padding);
  if (!input.storage) return;  // Another thread has been quicker.
  input.copy = std::move(copy);
  input.padding = padding;
  input.copied = range;
  copied_bytes_ += range.size();
  if (!input.findable && device_.id().is_cpu()) {
    engine::Value*& last = last_copies_[input.impl()];
    if (last != nullptr) held(*last).copy_of = nullptr;
    last = &value;
    input.copy_of = input.impl();
  }
  input.let_go();
}

c10::Storage HeldInputs::view(const engine::Value& value, std::string_view reader) {
  const Held& input = held(value);
  TORCH_CHECK(!input.suspension, "torch_dtr cannot recompute a result of ", reader,
              input.suspension->awaited != nullptr
                  ? ": it needs weights that FSDP2 has not gathered, as this is not the backward "
                    "pass of their block. Let the block's output take part in that backward pass"
                  : ": its weights, which FSDP2 shards, have changed since the forward pass. Call "
                    "backward() before you change them",
              ", or run that forward pass under torch_dtr.paused().");
  c10::StorageImpl* storage = input.impl();
  if (!is_intact(input) || (storage != nullptr && input.full_digest && !is_raced(storage) &&
                            input.full_digest != digest_on_host(input.storage, input.bytes))) {
    note_changed_unseen(*storage);
    throw_changed_unseen(reader, /*is_late=*/false);
  }
  return device::borrow_storage(data_of(value), input.bytes, device_.id());
}

const void* HeldInputs::data_of(const engine::Value& value) {
  const Held& input = held(value);
  if (input.copy.get() != nullptr) return input.copied_bytes().data() - input.copied.begin;
  return input.storage ? address(input.storage) : nullptr;
}

std::size_t HeldInputs::digest_of_copy(const engine::Value& value) {
  DTR_REQUIRE(!held(value).storage);
  return digest(held(value).copied_bytes());
}

const c10::DataPtr& HeldInputs::buffer(const engine::Value& value) {
  const Held& input = held(value);
  return input.storage ? input.impl()->_mutable_data_ptr_no_checks() : input.copy;
}

bool HeldInputs::was_read_as_trained_leaf(const engine::Value& value) {
  return held(value).is_trained_leaf;
}

Bytes HeldInputs::bytes_of(const engine::Value& value) { return held(value).bytes; }

const c10::Storage& HeldInputs::storage_of(const engine::Value& value) {
  return held(value).storage;
}

Bytes HeldInputs::bytes_held_for_history(const engine::Value& value) {
  const Held& input = held(value);
  if (!input.storage) return input.copied.size();
  return holders(*input.impl()) == 1 ? input.bytes : 0;
}

}  // namespace dtr::checkpoint_tensor
