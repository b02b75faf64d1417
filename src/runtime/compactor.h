// Clears chosen stretches of an accelerator's cache, by moving the values in them or evicting them.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "device/accelerator.h"
#include "engine/engine.h"

namespace dtr::runtime {

using engine::Bytes;

// Serves one request. It looks at the cache once, when it is made. REQUIRES: the lock is held for
// as long as it exists. It finds no segments if the allocator does not show its blocks.
//
// Note [Plugs]
// The allocator cannot be told where to put a block: it takes the smallest free one that fits. So
// to get a block in one place, we keep each that comes from another, as a plug, and ask again.
class Compactor {
 public:
  // Copies and plugs may raise the bytes in use, with all claims, up to `most_in_use`.
  Compactor(engine::Engine& engine, device::Accelerator& device, Bytes request, Bytes most_in_use);

  std::span<const device::Segment> segments() const { return segments_; }

  enum class Means : std::uint8_t { kMove, kMoveOrEvict };
  // False if a value is left in them. REQUIRES: the windows are of segments().
  bool clear(std::span<const device::Window> windows, Means means);

  // A block for the request from the lower or upper end of a cleared window, or null.
  c10::DataPtr take_lower(device::Window window);
  c10::DataPtr take_upper(device::Window window);
  // A block for the request that is in none of the present segments, or null.
  c10::DataPtr take_from_driver();

  // Of values that a plan counts on, and that found no hole.
  Bytes forced_bytes() const { return forced_bytes_; }

 private:
  bool move(engine::Value& value, std::span<const device::Window> windows);
  bool move_or_evict(engine::Value& value, std::span<const device::Window> windows);
  c10::DataPtr take(Bytes bytes, c10::function_ref<bool(device::Address)> is_wanted);

  engine::Engine& engine_;
  device::Accelerator& device_;
  Bytes request_;
  Bytes most_in_use_;
  Bytes forced_bytes_ = 0;
  std::vector<device::Segment> segments_;
  ska::flat_hash_map<device::Address, engine::Value*> movable_;
  std::vector<c10::DataPtr> plugs_;
};

}  // namespace dtr::runtime
