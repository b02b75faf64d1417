#pragma once

#include "runtime/scope/circumstances.h"
#include "runtime/scope/settings.h"

// Tensors that lie in mapped files, as loaders leave them. The system can drop their pages.

namespace dtr::runtime {

bool is_mapped_from_a_file(c10::StorageImpl& storage);

// Waits for the pages without the lock. It does no harm if they are unmapped meanwhile.
void read_into_cache(void* data, Bytes bytes);
// Tells the system, once the lock is free, that they will not be read again. No byte changes.
void page_out(void* data, Bytes bytes);
// Puts a copy of the pages in their place, so that whoever has their address sees no later change
// of the file. Throws std::bad_alloc.
void detach_from_file(void* data, Bytes bytes);

// Whether the call only reads the argument from its file, under offload_model. The argument then
// counts towards no limit, so that a checkpoint of any size can be loaded a tensor at a time.
bool is_read_from_a_file(const Argument& argument, const Settings& settings);
// Comes after a call, and pages out what that has copied from a file.
void page_out_what_was_loaded(const Call& call, const Settings& settings);

}  // namespace dtr::runtime
