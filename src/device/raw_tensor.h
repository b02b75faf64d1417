// Tensors over memory that somebody else owns.
#pragma once

#include <c10/core/Storage.h>

#include "engine/types.h"

namespace dtr::device {

c10::Storage borrow_storage(const void* data, engine::Bytes bytes, c10::Device device);

// The same buffer without its first bytes.
c10::DataPtr skip(c10::DataPtr buffer, engine::Bytes bytes);

// Enqueues a copy on the current stream, unseen by autograd, modes and the runtime.
void copy_bytes(void* target, c10::Device targets_device, const void* source,
                c10::Device sources_device, engine::Bytes bytes);

}  // namespace dtr::device
