// Asks plain storages to report when code outside our kernels takes a mutable pointer to them.
#pragma once

#include <c10/core/StorageImpl.h>

#include <vector>

namespace dtr::checkpoint_tensor {

template <typename Storage>
concept Watchable = requires(Storage& storage) {
  storage.has_materializer();
};

// From torch 2.13.
inline constexpr bool kCanWatchWrites = Watchable<c10::StorageImpl>;

// Sets who hears of such a pointer, before it is given out.
void set_write_listener(void (*listener)(c10::StorageImpl& storage));

// The storage reports once. False if the storage cannot be watched.
bool watch_writes(c10::StorageImpl& storage);
void stop_watching(c10::StorageImpl& storage);

// The storages on `device` whose report one of our own kernels has used up. They may be gone.
std::vector<const c10::StorageImpl*> take_spent_watches(c10::Device device);

}  // namespace dtr::checkpoint_tensor
