#include "runtime/origins.h"

namespace dtr::runtime {

Origins& Origins::instance() {
  static auto* const origins = new Origins;
  return *origins;
}

void Origins::note(c10::StorageImpl& storage, const Origin& origin) {
  Origin* const old = find(&storage);
  if (old == nullptr) {
    note_new(storage, origin);
  } else if (outlasts_steps(origin.kind) || !outlasts_steps(old->kind)) {
    *old = origin;
  }
}

void Origins::move(const c10::StorageImpl& from, c10::StorageImpl& to) {
  const Origin* origin = find(&from);
  if (origin == nullptr) return;
  note(to, Origin(*origin));
  origins_.erase(&from);
}

}  // namespace dtr::runtime
