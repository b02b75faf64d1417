#include "runtime/inputs/input_checks.h"

#include <c10/core/DeviceGuard.h>

#include <cstring>

#include "checkpoint_tensor/checkpoint_tensor_impl.h"
#include "device/raw_tensor.h"
#include "replay/recipe.h"
#include "runtime/scope/autograd_clock.h"
#include "transfer/side_stream.h"

namespace dtr::runtime {
namespace {

using checkpoint_tensor::append_parts;
using checkpoint_tensor::Fingerprint;
using checkpoint_tensor::HeldInputs;
using engine::Bytes;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// These bound what a program without backward passes gathers.
constexpr std::size_t kMostKnown = 1 << 14;
constexpr std::size_t kMostDue = 1 << 11;

// Null if the storage is gone, or no longer has those bytes to itself. A reference might take the
// GIL, but one that another thread drops meanwhile is freed only in the order of its stream.
const void* find_data(const WeakStorage& weak, const checkpoint_tensor::Coverage& coverage) {
  c10::StorageImpl* storage = weak._unsafe_get_target();
  if (weak.expired() || std::cmp_less(storage->nbytes(), coverage.range.end) ||
      checkpoint_tensor::CheckpointStorage::tracked(storage) != nullptr) {
    return nullptr;
  }
  return storage->_mutable_data_ptr_no_checks().get();
}

[[noreturn]] void report_change(HeldInputs& held, const WeakStorage& storage,
                                std::string_view reader, bool is_late) {
  if (!storage.expired()) held.note_changed_unseen(*storage._unsafe_get_target());
  checkpoint_tensor::throw_changed_unseen(reader, is_late);
}

}  // namespace

InputChecks::Shared InputChecks::find(const c10::StorageImpl& storage, const Coverage& coverage) {
  const auto found = known_.find(&storage);
  Shared known = found != known_.end() ? found->second.fingerprint.lock() : nullptr;
  if (!known || !known->coverage.includes(coverage)) return nullptr;
  if (std::exchange(found->second.until_first_use, nullptr)) {
    read_weights_.emplace_back(known->storage, known->coverage);
  }
  return known;
}

InputChecks::Shared InputChecks::take(c10::StorageImpl& storage, const Coverage& coverage,
                                      bool is_weight) {
  const bool is_cpu = device_.id().is_cpu();
  if (known_.size() + read_weights_.size() > kMostKnown) end_pass();
  if (is_weight && !expected_weights_.empty()) {
    take_expected_weights();
    if (Shared known = find(storage, coverage)) return known;
  }
  auto made = std::make_shared<Fingerprint>(
      Fingerprint{checkpoint_tensor::weak_reference_to(storage), coverage, is_weight});
  if (is_cpu) {
    made->hash = hash_on_host(storage._mutable_data_ptr_no_checks().get(), coverage);
    // Hashing a small one again is as quick as finding it.
    if (coverage.range.size() <= Coverage::kMostCopied) return made;
  } else {
    take_together({&made, 1});
    if (is_weight && coverage.is_viewed()) read_weights_.emplace_back(made->storage, coverage);
  }
  known_[&storage] = {made};
  return made;
}

void InputChecks::take_together(std::span<const Shared> fingerprints) {
  if (fingerprints.empty()) return;
  const c10::DeviceGuard guard(device_.id());
  const auto hidden = device::hide_operators();
  std::vector<at::Tensor> parts;
  Bytes end = 0;
  for (const Shared& one : fingerprints) {
    const Bytes begin = end;
    const void* data = one->storage._unsafe_get_target()->_mutable_data_ptr_no_checks().get();
    end += append_parts(parts, data, one->coverage, device_.id());
    one->place_on_sheet = {begin, end};
  }
  const at::Tensor sheet = checkpoint_tensor::join_parts(parts);
  device_.note_own_use(sheet.storage().data_ptr(), /*writes=*/true);
  for (const Shared& one : fingerprints) one->sheet = sheet;
}

void InputChecks::take_expected_weights() {
  std::vector<Shared> ahead;
  for (auto& [storage, coverage] : std::exchange(expected_weights_, {})) {
    if (find_data(storage, coverage) == nullptr) continue;
    ahead.push_back(std::make_shared<Fingerprint>(Fingerprint{std::move(storage), coverage, true}));
  }
  const auto samples =
      std::ranges::partition(ahead, [](const Shared& one) { return !one->coverage.is_sample; });
  take_together({ahead.begin(), samples.begin()});
  take_together(samples);
  for (const Shared& one : ahead) known_[one->storage._unsafe_get_target()] = {one, one};
}

void InputChecks::end_pass() {
  if (!known_.empty()) known_.clear();
  if (!read_weights_.empty()) expected_weights_ = std::exchange(read_weights_, {});
}

void InputChecks::before_write(const c10::StorageImpl& storage) {
  if (!known_.empty()) known_.erase(&storage);
  if (!read_when_due_.empty() && read_when_due_.count(&storage) != 0) flush();
}

void InputChecks::check(const engine::Operator& op) {
  for (const auto& [input, fingerprint] : replay::Recipe::of(op).fingerprints) {
    if (!held_.is_raced(fingerprint->storage._unsafe_get_target()))
      compare(fingerprint, *op.inputs[input].value, op.name);
  }
  if (due_.size() >= kMostDue) flush();
}

// A weight is read by many replays, and stays where it is. So one look at the end of the backward
// pass serves them all.
void InputChecks::compare(const Shared& then, const engine::Value& input, std::string_view reader) {
  const bool can_wait = then->is_of_weight && HeldInputs::storage_of(input) && is_in_backward();
  const void* data = HeldInputs::data_of(input);
  if (can_wait && (then->has_been_compared || !device_.id().is_cpu())) {
    if (std::exchange(then->awaits_comparison, true)) return;
    read_when_due_.insert(then->storage._unsafe_get_target());
    put_off({then, reader});
  } else if (device_.id().is_cpu()) {
    then->has_been_compared = then->coverage.range.size() > Coverage::kMostCopied;
    if (hash_on_host(data, then->coverage) != then->hash)
      report_change(held_, then->storage, reader, /*is_late=*/false);
  } else {
    const auto hidden = device::hide_operators();
    std::vector<at::Tensor> parts;
    append_parts(parts, data, then->coverage, device_.id());
    const at::Tensor now = checkpoint_tensor::join_parts(parts);
    device_.note_own_use(now.storage().data_ptr(), /*writes=*/true);
    put_off({then, reader, now});
  }
}

void InputChecks::put_off(Comparison comparison) {
  due_.push_back(std::move(comparison));
  const int backward = backward_number();
  if (!is_in_backward() || std::exchange(backward_that_flushes_, backward) == backward) return;
  call_if_backward_succeeds([this] {
    const locking::Lock lock;
    flush();
    throw_if_changed();
  });
}

void InputChecks::flush() {
  if (device_.is_capturing()) return;
  // A writer that comes in while `send` allocates must find the comparisons still due. It sends
  // them itself, and ours, which may have read the new bytes, are thrown away.
  while (!due_.empty() && !device_.id().is_cpu()) {
    const locking::Interference interference;
    std::optional<Delivery> delivery = send(due_);
    if (interference.has_happened()) continue;
    if (delivery) sent_.push_back(std::move(*delivery));
    break;
  }
  if (due_.empty()) return;
  const std::vector<Comparison> due = std::exchange(due_, {});
  read_when_due_.clear();
  for (const Comparison& one : due) one.then->awaits_comparison = false;
  if (!device_.id().is_cpu()) return;
  for (const auto& [then, reader, now] : due) {
    const void* data = find_data(then->storage, then->coverage);
    if (data != nullptr && hash_on_host(data, then->coverage) != then->hash)
      report_change(held_, then->storage, reader, /*is_late=*/true);
  }
}

std::optional<InputChecks::Delivery> InputChecks::send(std::vector<Comparison> comparisons) {
  const c10::Device id = device_.id();
  const c10::DeviceGuard guard(id);
  const auto hidden = device::hide_operators();
  const auto takes_sample = [](const Comparison& one) {
    return !one.now.defined() && one.then->coverage.is_sample;
  };
  std::ranges::partition(comparisons, std::not_fn(takes_sample));
  Delivery delivery{.arrival = c10::Event(id.type())};
  std::vector<at::Tensor> parts;
  std::vector<at::Tensor> new_parts;
  std::vector<at::Tensor> new_samples;
  for (const Comparison& one : comparisons) {
    const auto& [then, reader, now] = one;
    const void* data = find_data(then->storage, then->coverage);
    if (!now.defined() && data == nullptr) continue;
    const checkpoint_tensor::ByteRange place = then->place_on_sheet;
    const c10::DataPtr& sheet = then->sheet.storage().data_ptr();
    device_.note_own_use(sheet, /*writes=*/false);
    parts.emplace_back(
        device::borrow_bytes(static_cast<char*>(sheet.get()) + place.begin, place.size(), id));
    if (now.defined()) {
      device_.note_own_use(now.storage().data_ptr(), /*writes=*/false);
      new_parts.push_back(now);
    } else {
      device_.note_own_use(then->storage._unsafe_get_target()->_mutable_data_ptr_no_checks(),
                           /*writes=*/false);
      append_parts(takes_sample(one) ? new_samples : new_parts, data, then->coverage, id);
    }
    delivery.entries.push_back({then->storage, reader, place.size()});
  }
  if (parts.empty()) return std::nullopt;
  std::ranges::move(new_parts, std::back_inserter(parts));
  if (!new_samples.empty()) parts.push_back(checkpoint_tensor::join_parts(new_samples));
  const at::Tensor joined = checkpoint_tensor::join_parts(parts);
  delivery.half = joined.numel() / 2;
  delivery.on_host = transfer::allocate_on_host(joined.numel(), id);
  device::copy_bytes(delivery.on_host.get(), c10::kCPU, joined.const_data_ptr(), id,
                     joined.numel());
  if (const auto stream = device_.current_stream()) delivery.arrival.record(*stream);
  return delivery;
}

void InputChecks::throw_if_changed(bool waits) {
  if (sent_.empty() || device_.is_capturing()) return;
  if (waits) sent_.back().arrival.synchronize();
  std::optional<Delivery::Entry> changed;
  for (; !sent_.empty() && sent_.front().arrival.query(); sent_.pop_front()) {
    const Delivery& delivery = sent_.front();
    const char* next = static_cast<const char*>(delivery.on_host.get());
    for (const Delivery::Entry& entry : delivery.entries) {
      if (std::memcmp(next, next + delivery.half, entry.bytes) != 0) {
        if (!entry.storage.expired())
          held_.note_changed_unseen(*entry.storage._unsafe_get_target());
        if (!changed) changed = entry;
      }
      next += entry.bytes;
    }
  }
  if (changed) checkpoint_tensor::throw_changed_unseen(changed->reader, /*is_late=*/true);
}

}  // namespace dtr::runtime
