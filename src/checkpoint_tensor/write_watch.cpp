#include "checkpoint_tensor/write_watch.h"

#include <atomic>
#include <mutex>

#include "checkpoint_tensor/interception.h"
#include "checkpoint_tensor/runtime.h"

namespace dtr::checkpoint_tensor {
namespace {

// Apart from the runtime's lock, which a kernel's worker thread must not wait for.
struct Spent {
  std::mutex mutex;
  std::vector<std::pair<c10::Device, const c10::StorageImpl*>> storages;
};
std::atomic<bool> any_spent = false;

Spent& spent() {
  static auto* const state = new Spent;
  return *state;
}

[[maybe_unused]] void on_mutable_access(c10::StorageImpl* storage) {
  if (!KernelScope::declares_writes()) {
    Runtime::before_write({&storage, 1});
    return;
  }
  const std::scoped_lock lock(spent().mutex);
  spent().storages.emplace_back(storage->device(), storage);
  any_spent = true;
}

template <typename Storage>
bool set_watch(Storage& storage, bool on) {
  if constexpr (Watchable<Storage>) {
    if (!on) {
      storage.clear_materializer();
    } else if (!storage.has_materializer()) {  // Copy-on-write storages have their own.
      storage.set_materializer(&on_mutable_access);
      return true;
    }
  }
  return false;
}

}  // namespace

bool watch_writes(c10::StorageImpl& storage) { return set_watch(storage, true); }

void stop_watching(c10::StorageImpl& storage) { set_watch(storage, false); }

bool any_watch_is_spent() { return any_spent; }

std::vector<const c10::StorageImpl*> take_spent_watches(c10::Device device) {
  std::vector<const c10::StorageImpl*> taken;
  const std::scoped_lock lock(spent().mutex);
  std::erase_if(spent().storages, [&](const auto& entry) {
    if (entry.first == device) taken.push_back(entry.second);
    return entry.first == device;
  });
  any_spent = !spent().storages.empty();
  return taken;
}

}  // namespace dtr::checkpoint_tensor
