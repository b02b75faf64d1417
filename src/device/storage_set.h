#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>

namespace dtr::device {

// A mark on storages that are not ours. It keeps none of them alive.
class StorageSet {
 public:
  void insert(c10::StorageImpl& storage) {
    if (storages_.size() >= next_purge_) purge();
    storages_.emplace(&storage, Weak(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage)));
  }

  bool contains(const c10::StorageImpl* storage) const {
    return !storages_.empty() && storages_.count(storage) != 0;
  }

 private:
  using Weak = c10::weak_intrusive_ptr<c10::StorageImpl>;

  void purge() {
    for (auto entry = storages_.begin(); entry != storages_.end();) {
      entry = entry->second.expired() ? storages_.erase(entry) : std::next(entry);
    }
    next_purge_ = std::max(2 * storages_.size(), storages_.bucket_count() / 4);
  }

  // The weak references keep other storages from taking these addresses.
  ska::flat_hash_map<const c10::StorageImpl*, Weak> storages_;
  std::size_t next_purge_ = 0;
};

}  // namespace dtr::device
