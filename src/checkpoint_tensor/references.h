// Counting and dropping references to tensors and storages, which Python may hold too.
#pragma once

#include <c10/core/Storage.h>

#include "locking/lock.h"

namespace dtr::checkpoint_tensor {

// The references to a tensor or storage, without that of a Python object which only it keeps alive.
template <typename Impl>
std::size_t holders(const Impl& impl) {
  const std::size_t count = c10::raw::intrusive_ptr::use_count(const_cast<Impl*>(&impl));
  return count > 1 && impl.pyobj_slot()->has_unique_reference() ? count - 1 : count;
}

// Drops the reference once the lock is free; see Note [The runtime's lock].
template <typename Impl, typename Null>
void drop_later(c10::intrusive_ptr<Impl, Null> reference) {
  locking::drop_later(reference.release(), [](void* impl) {
    c10::intrusive_ptr<Impl, Null>::reclaim(static_cast<Impl*>(impl));
  });
}

inline void drop_later(c10::Storage storage) {
  drop_later(c10::intrusive_ptr<c10::StorageImpl>::reclaim(storage.unsafeReleaseStorageImpl()));
}

template <typename Impl>
bool has_python_object(const Impl& impl) {
  return impl.pyobj_slot()->load_pyobj() != nullptr;
}

template <typename Impl>
c10::intrusive_ptr<Impl> reference_to(Impl& impl) {
  return c10::intrusive_ptr<Impl>::reclaim_copy(&impl);
}

}  // namespace dtr::checkpoint_tensor
