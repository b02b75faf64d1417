// Where offloaded values are kept. See Note [Transfers] for when, and docs/offloading.md.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

#include <memory>
#include <optional>
#include <string>

#include "engine/types.h"

namespace dtr::transfer {

using engine::Bytes;

// A value's buffer, and the one stream that uses it. That is empty off an accelerator.
struct Buffer {
  void* data;
  std::optional<c10::Stream> stream;
};

// The bytes of one value, which never change. It has one transfer at a time, and that must be
// awaited before the buffer is freed or the copy dropped. Members need the runtime's lock.
class Copy : public std::enable_shared_from_this<Copy> {
 public:
  virtual ~Copy() = default;

  virtual void begin_fetch(const Buffer& buffer) = 0;
  // Makes later work on the buffer's stream wait for the transfer. Throws if that has failed.
  virtual void await(const Buffer& buffer) = 0;
  // Whether await() blocks the host, and not just a stream.
  virtual bool is_awaited_by_host() const = 0;

  // The bytes in the host's address space, where they count towards no limit. Only a folder's may
  // be written. They outlast the copy, and may be dropped without the lock. Throws as a fetch does.
  virtual c10::DataPtr view_on_host() = 0;
};

class Destination {
 public:
  virtual ~Destination() = default;

  // The copy reads the buffer after the work that its stream has now. Throws if there is no room.
  virtual std::shared_ptr<Copy> begin_store(const Buffer& buffer, Bytes bytes) = 0;

  // As measured. It changes only by much, as each change costs the engine its plans.
  virtual Bytes bytes_per_second() = 0;
  // What offload_limit="auto" means. It does not change.
  virtual Bytes automatic_limit() const = 0;
  virtual std::string describe() const = 0;

  bool has_warned = false;
};

// `name` is "host" or a folder. Each is opened and measured once. Needs no lock, and may take a
// while. Throws std::invalid_argument or std::system_error.
std::shared_ptr<Destination> open_destination(const std::string& name, c10::Device device);

// Whether the buffer is a view of a folder's copy.
bool is_mapped_copy(const c10::DataPtr& buffer);
// The copy that the buffer is a view of, if its file no longer has the bytes that were stored. Then
// the buffer must not be read, and every fetch of the copy fails. Otherwise null.
std::shared_ptr<Copy> find_damaged_copy(const c10::DataPtr& buffer);

}  // namespace dtr::transfer
