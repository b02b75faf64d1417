#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <optional>
#include <variant>

namespace dtr::device {

// Notes on storages that are not ours. It keeps none of them alive.
//
// Most storages of a backward pass are gone a few operators later. So a new note waits in a short
// queue, and reaches the table only if its storage outlives that, or if anything is looked up.
// Even lookups therefore need the lock.
template <typename Note>
class StorageMap {
 public:
  // If the storage has a note already, that one stays.
  void insert(c10::StorageImpl& storage, const Note& note = {}) {
    file(waiting_[next_]);
    waiting_[next_].emplace(Weak(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage)),
                            note);
    next_ = (next_ + 1) % waiting_.size();
    is_any_waiting_ = true;
  }

  // Null if the storage has none. Valid until the next change.
  const Note* find(const c10::StorageImpl* storage) const {
    file_all();
    const auto found = entries_.empty() ? entries_.end() : entries_.find(storage);
    return found == entries_.end() ? nullptr : &found->second.second;
  }
  Note* find(const c10::StorageImpl* storage) {
    return const_cast<Note*>(std::as_const(*this).find(storage));
  }
  bool contains(const c10::StorageImpl* storage) const { return find(storage) != nullptr; }

  // Makes an empty note if there is none, which takes longer than insert. Valid as that of find.
  Note& note(c10::StorageImpl& storage) {
    if (!contains(&storage)) insert(storage);
    return *find(&storage);
  }

  void erase(const c10::StorageImpl* storage) {
    file_all();
    entries_.erase(storage);
  }

  // Gives the note of the first storage, if it has one, to the second.
  void move(const c10::StorageImpl& from, c10::StorageImpl& to) {
    if (const Note* note = find(&from)) insert(to, Note(*note));
    erase(&from);
  }

  // About how many there are.
  std::size_t size() const { return entries_.size(); }

  // Calls visit(c10::StorageImpl&, const Note&) for each storage that still exists.
  template <typename Visit>
  void for_each(Visit visit) const {
    file_all();
    purge();
    for (const auto& [storage, entry] : entries_)
      visit(*entry.first._unsafe_get_target(), entry.second);
  }

 private:
  // The weak reference keeps other storages from taking the address.
  using Weak = c10::weak_intrusive_ptr<c10::StorageImpl>;
  using Entry = std::pair<Weak, Note>;

  void file(std::optional<Entry>& entry) const {
    if (entry && !entry->first.expired()) {
      if (entries_.size() >= next_purge_) purge();
      const c10::StorageImpl* storage = entry->first._unsafe_get_target();
      entries_.emplace(storage, std::move(*entry));
    }
    entry.reset();
  }

  void file_all() const {
    if (!std::exchange(is_any_waiting_, false)) return;
    for (std::optional<Entry>& entry : waiting_) file(entry);
  }

  void purge() const {
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      entry = entry->second.first.expired() ? entries_.erase(entry) : std::next(entry);
    }
    next_purge_ = std::max(2 * entries_.size(), entries_.bucket_count() / 4);
  }

  // Filing changes nothing that a caller can see.
  mutable std::array<std::optional<Entry>, 16> waiting_;
  mutable bool is_any_waiting_ = false;
  mutable ska::flat_hash_map<const c10::StorageImpl*, Entry> entries_;
  mutable std::size_t next_purge_ = 0;
  std::size_t next_ = 0;
};

using StorageSet = StorageMap<std::monostate>;

}  // namespace dtr::device
