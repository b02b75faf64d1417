// What PyTorch's device-generic interface does not tell of an accelerator's caching allocator.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/util/FunctionRef.h>
#include <dtr/export.h>

#include <memory>

#include "device/block_map.h"

namespace dtr::device {

using engine::round_up;

// The defaults are for an allocator of which nothing more is known. Thread-safe.
class BlockCache {
 public:
  virtual ~BlockCache() = default;

  // Called when a budget opens. Throws a ValueError if no limit can be held with these settings.
  virtual void read_settings() {}
  // The part of the device that this process may take.
  virtual double allowed_share() { return 1; }
  // The size that the allocator makes of a request.
  virtual engine::Bytes rounded(engine::Bytes request) const { return round_up(request, 512); }
  // The largest block that it may count for one: it does not split off a small remainder.
  virtual engine::Bytes block_bytes(engine::Bytes request) const {
    return rounded(request) + (request > kLargestSmallBlock ? kLargestSmallBlock : 0);
  }
  // The largest request whose block is sure to take at most `bytes`; 0 if none over 1 MiB is.
  engine::Bytes largest_request(engine::Bytes bytes) const {
    engine::Bytes request = bytes / kLargestSmallBlock * kLargestSmallBlock;
    while (request > 0 && block_bytes(request) > bytes) request -= kLargestSmallBlock;
    return request > kLargestSmallBlock ? request : 0;
  }

  // Whether it notes a Python traceback for each block.
  virtual bool records_history() { return false; }

  // False if it is known that the allocator has done nothing since the last call.
  virtual bool take_may_have_changed() { return true; }

  // The rest is called only if this is true.
  virtual bool shows_blocks() const { return false; }
  // Calls `allocate`, but gives up with a null pointer before the allocator asks the driver.
  virtual c10::DataPtr take_cached(c10::function_ref<c10::DataPtr()> /*allocate*/) { return {}; }
  // What the allocator asks the driver for, if no cached block serves the request.
  virtual engine::Bytes segment_bytes(engine::Bytes request) const { return request; }
  // The blocks that could serve the request on the current stream. The map is valid until the next
  // call, and this alone needs the runtime's lock.
  virtual const BlockMap& blocks_for(engine::Bytes /*request*/) {
    static const auto* const none = new BlockMap;
    return *none;
  }
  const BlockMap& large_blocks() { return blocks_for(kLargestSmallBlock + 1); }
  // Whether a segment of any size can be split for smaller requests.
  virtual bool splits_all_segments() const { return true; }

  // Smaller requests are served from segments of their own.
  static constexpr engine::Bytes kLargestSmallBlock = engine::Bytes{1} << 20;
};

// A backend calls this when it is loaded. `make` is called once for each of its devices.
using MakeBlockCache = std::unique_ptr<BlockCache> (*)(c10::Device device);
DTR_API void register_block_cache(c10::DeviceType type, MakeBlockCache make);

}  // namespace dtr::device
