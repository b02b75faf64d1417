// Tensors over memory that somebody else owns.
#pragma once

#include <c10/core/Storage.h>

#include "engine/types.h"

namespace dtr::device {

c10::Storage borrow_storage(const void* data, engine::Bytes bytes, c10::Device device);

// Enqueues a copy on the current stream, unseen by autograd, modes and the runtime.
void copy_bytes(void* target, const void* source, engine::Bytes bytes, c10::Device device);

}  // namespace dtr::device
