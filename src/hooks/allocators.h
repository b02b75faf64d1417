#pragma once

#include "device/accelerator.h"

namespace dtr::hooks {

// Sends the requests for this type of device to their device's supplier, if it has one, for good.
// See Note [Hooking the allocator].
void hook_allocator(device::Accelerator& device);

}  // namespace dtr::hooks
