// Clears chosen stretches of an accelerator's cache, by moving the values in them or evicting them.
#pragma once

#include "runtime/card/tenants.h"

namespace dtr::runtime {

using engine::Bytes;

// Serves one request. If another thread comes in while it waits for a disk, it gives up.
//
// Note [Plugs]
// The allocator cannot be told where to put a block: it takes the smallest free one that fits. So
// to get a block in one place, we first take all the holes that it would prefer, each as one plug,
// and give those back afterwards.
class Compactor {
 public:
  // Copies and plugs may raise the bytes in use, with all claims, up to `most_in_use`.
  Compactor(engine::Engine& engine, device::Accelerator& device, Tenants& tenants, Bytes request,
            Bytes most_in_use);

  // Valid until the next call of another member.
  device::WindowFinder windows();

  enum class Means : std::uint8_t { kMove, kMoveOrEvict };
  // False if a value is left in them.
  bool clear(std::span<const device::Range> windows, Means means);

  // Plugs cost the host's time. Many are worth it only for a block that will not be movable, as
  // that would cut a segment in two anywhere else.
  static constexpr std::size_t kFewPlugs = 64;
  static constexpr std::size_t kManyPlugs = 1024;
  // A block for the request from the start of a hole that `is_wanted`, or null.
  using IsWanted = c10::function_ref<bool(device::Range hole)>;
  c10::DataPtr take(IsWanted is_wanted, std::size_t most_plugs) {
    return take(request_, is_wanted, most_plugs);
  }

 private:
  const device::BlockMap& map() { return device_.cache().blocks_for(request_); }
  bool move(engine::Value::Handle tenant, std::span<const device::Range> windows);
  bool move_or_evict(engine::Value::Handle tenant, std::span<const device::Range> windows);
  bool is_spare(const engine::Value& value) const;
  c10::DataPtr take(Bytes bytes, IsWanted is_wanted, std::size_t most_plugs);
  c10::DataPtr take_if_room(Bytes bytes);

  engine::Engine& engine_;
  device::Accelerator& device_;
  Tenants& tenants_;
  std::optional<c10::Stream> stream_ = device_.current_stream();
  locking::Interference interference_;
  Bytes request_;
  Bytes most_in_use_;
};

}  // namespace dtr::runtime
