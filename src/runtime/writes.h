#pragma once

#include "runtime/running_kernels.h"

namespace dtr::runtime {

class Runtime;

// Makes it safe to change these storages, on whatever device, in a way that is not recorded. See
// Note [Held inputs]. Takes the lock, and may free it for a while.
void before_write(Storages written);

// The same for offloadable constants that a call writes. They stay so if nothing needs their old
// contents any more, and else turn plain. REQUIRES: the lock is held, and they are `runtime`'s.
void before_write_in_place(Runtime& runtime, Storages written);

// The same for a write that is no call of ours, so that no running first run knows of it yet.
void before_outside_write(c10::StorageImpl& storage);

}  // namespace dtr::runtime
