#include "runtime/origins.h"

namespace dtr::runtime {

Origins& Origins::instance() {
  static auto* const origins = new Origins;
  return *origins;
}

void Origins::note(c10::StorageImpl& storage, const Origin& origin) {
  if (entries_.size() >= next_purge_) purge();
  const c10::weak_intrusive_ptr<c10::StorageImpl> weak(
      c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage));
  const auto [entry, is_new] = entries_.emplace(&storage, Entry{weak, origin});
  if (!is_new && (outlasts_steps(origin.kind) || !outlasts_steps(entry->second.origin.kind))) {
    entry->second.origin = origin;
  }
}

void Origins::move(const c10::StorageImpl& from, c10::StorageImpl& to) {
  const Origin* origin = find(&from);
  if (origin == nullptr) return;
  note(to, Origin(*origin));
  entries_.erase(&from);
}

Origin* Origins::find(const c10::StorageImpl* storage) {
  const auto found = entries_.find(storage);
  return found == entries_.end() ? nullptr : &found->second.origin;
}

void Origins::purge() {
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    entry = entry->second.storage.expired() ? entries_.erase(entry) : std::next(entry);
  }
  next_purge_ = std::max(2 * entries_.size(), entries_.bucket_count() / 4);
}

}  // namespace dtr::runtime
