#include "checkpoint_tensor/suspended_inputs.h"

#include <utility>

#include "checkpoint_tensor/byte_range.h"
#include "checkpoint_tensor/digest.h"

namespace dtr::checkpoint_tensor {
namespace {

// Only this shows a write to another rank's shard. On an accelerator it would make the host wait.
std::size_t digest_if_on_host(c10::StorageImpl& storage) {
  if (storage.device_type() != c10::kCPU) return 0;
  return digest(ByteRange{0, static_cast<Bytes>(storage.nbytes())}.bytes_in(storage));
}

std::vector<std::uint64_t> list_dependent_operators(const engine::Value& source) {
  ska::flat_hash_set<std::uint64_t> found;
  std::vector<const engine::Value*> pending{&source};
  while (!pending.empty()) {
    const engine::Value* value = pending.back();
    pending.pop_back();
    for (const auto& use : value->consumers) {
      if (!found.insert(use.op->id).second) continue;
      for (const auto& output : use.op->outputs) {
        if (output.value != nullptr) pending.push_back(output.value);
      }
    }
  }
  return {found.begin(), found.end()};
}

}  // namespace

SuspendedInputs::Suspension::Suspension(SuspendedInputs& all, engine::Value& value,
                                        c10::StorageImpl& storage)
    : all_(all), value_(value), storage_(storage),
      dependent_operators_(list_dependent_operators(value)), digest_(digest_if_on_host(storage)) {
  const bool is_first = all.waiting_.emplace(&storage, this).second;
  DTR_REQUIRE(is_first);
  for (const std::uint64_t op : dependent_operators_) ++all.blocked_[op];
}

SuspendedInputs::Suspension::~Suspension() {
  if (is_waiting_) all_.waiting_.erase(&storage_);
  for (const std::uint64_t op : dependent_operators_) {
    if (--all_.blocked_[op] == 0) all_.blocked_.erase(op);
  }
}

bool SuspendedInputs::Suspension::stop_waiting() {
  if (std::exchange(is_waiting_, false)) all_.waiting_.erase(&storage_);
  return digest_if_on_host(storage_) == digest_;
}

engine::Value* SuspendedInputs::find(const c10::StorageImpl* storage) const {
  const auto found = waiting_.find(storage);
  return found == waiting_.end() ? nullptr : &found->second->value_;
}

}  // namespace dtr::checkpoint_tensor
