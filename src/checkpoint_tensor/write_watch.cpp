#include "checkpoint_tensor/write_watch.h"

#include <atomic>
#include <mutex>

#include "checkpoint_tensor/kernel_scope.h"

namespace dtr::checkpoint_tensor {
namespace {

// Has a mutex of its own, so that kernels which only read never wait for the runtime's lock.
struct Spent {
  std::mutex mutex;
  std::vector<std::pair<c10::Device, const c10::StorageImpl*>> storages;
};
std::atomic<bool> any_spent = false;
std::atomic<void (*)(c10::StorageImpl&)> write_listener = nullptr;

Spent& spent() {
  static auto* const state = new Spent;
  return *state;
}

[[maybe_unused]] void on_mutable_access(c10::StorageImpl* storage) {
  if (!KernelScope::declares_writes()) {
    write_listener.load()(*storage);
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

void set_write_listener(void (*listener)(c10::StorageImpl&)) { write_listener = listener; }

bool watch_writes(c10::StorageImpl& storage) { return set_watch(storage, true); }

void stop_watching(c10::StorageImpl& storage) { set_watch(storage, false); }

std::vector<const c10::StorageImpl*> take_spent_watches(c10::Device device) {
  std::vector<const c10::StorageImpl*> taken;
  if (!any_spent) return taken;
  const std::scoped_lock lock(spent().mutex);
  std::erase_if(spent().storages, [&](const auto& entry) {
    if (entry.first == device) taken.push_back(entry.second);
    return entry.first == device;
  });
  any_spent = !spent().storages.empty();
  return taken;
}

}  // namespace dtr::checkpoint_tensor
