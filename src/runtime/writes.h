#pragma once

#include "runtime/running_kernels.h"

namespace dtr::runtime {

// Makes it safe to change these storages, on whatever device, in a way that is not recorded. See
// Note [Held inputs]. Takes the lock, and may free it for a while.
void before_write(Storages written);

// The same for a write that is no call of ours, so that no running first run knows of it yet.
void before_outside_write(c10::StorageImpl& storage);

}  // namespace dtr::runtime
