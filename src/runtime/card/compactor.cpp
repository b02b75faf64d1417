#include "runtime/card/compactor.h"

#include <algorithm>

#include "checkpoint_tensor/slot.h"

namespace dtr::runtime {

using checkpoint_tensor::Slot;
using device::Address;
using device::Range;

Compactor::Compactor(engine::Engine& engine, device::Accelerator& device, Tenants& tenants,
                     Bytes request, Bytes most_in_use)
    : engine_(engine), device_(device), tenants_(tenants), request_(request),
      most_in_use_(most_in_use) {}

device::WindowFinder Compactor::windows() {
  return {map(), [this](Address address) {
            using device::Tenancy;
            const engine::Value* value = tenants_.find_movable(address, stream_);
            return value == nullptr                          ? Tenancy::kFixed
                   : engine_.context().is_in_transit(*value) ? Tenancy::kInTransit
                   : is_spare(*value)                        ? Tenancy::kSpare
                                                             : Tenancy::kMovable;
          }};
}

bool Compactor::clear(std::span<const Range> windows, Means means) {
  std::vector<engine::Value*> values;
  const device::BlockMap::Blocks& blocks = map().blocks();
  for (const Range window : windows) {
    const auto end = blocks.lower_bound(window.end());
    for (auto block = blocks.lower_bound(window.address); block != end; ++block) {
      if (block->second.is_free) continue;
      // Another thread may have taken a hole since the window was found.
      if (values.emplace_back(tenants_.find_movable(block->first, stream_)) == nullptr)
        return false;
    }
  }
  // The largest have the fewest holes to choose from.
  std::ranges::stable_sort(values, std::greater<>(), &engine::Value::bytes);
  std::vector<engine::Value::Handle> tenants(values.size());
  std::ranges::transform(values, tenants.begin(), &engine::Value::handle);
  return std::ranges::all_of(tenants, [&](engine::Value::Handle tenant) {
    return means == Means::kMove ? move(tenant, windows) : move_or_evict(tenant, windows);
  });
}

// Whether evicting it now costs nothing that the policy does not mean to pay.
bool Compactor::is_spare(const engine::Value& value) const {
  return value.pending == 0 && engine_.context().policy->spares(value);
}

bool Compactor::move(engine::Value::Handle tenant, std::span<const Range> windows) {
  if (interference_.has_happened()) return false;
  if (engine_.graph().find(tenant) == nullptr) return true;
  engine::Value& value = *engine_.graph().find(tenant);
  if (!engine_.transfers().await_fetch(value)) return false;
  if (!value.is_resident()) return true;
  if (is_spare(value)) return engine_.evictor().try_evict(value);
  const auto is_outside = [&](Range hole) {
    return std::ranges::none_of(windows, [&](const Range& window) {
      return window.overlaps({hole.address, value.bytes});
    });
  };
  c10::DataPtr target = take(value.bytes, is_outside, kFewPlugs);
  if (!target || !engine_.transfers().await_store(value)) return false;
  device_.relocate(Slot::of(value).buffer(), std::move(target), value.bytes);
  tenants_.note(value);
  return true;
}

// The policy knows better than the layout what is cheap to lose, so its victims go first, in the
// hope of a hole for the value.
bool Compactor::move_or_evict(engine::Value::Handle tenant, std::span<const Range> windows) {
  constexpr Bytes kVictimBytesPerByte = 2;
  constexpr int kMostVictims = 16;
  const Bytes before = engine_.resident_bytes();
  for (int victims = 0; !move(tenant, windows); ++victims) {
    if (interference_.has_happened()) return false;
    engine::Value& value = *engine_.graph().find(tenant);
    const bool has_tried_enough = victims == kMostVictims || before - engine_.resident_bytes() >=
                                                                 kVictimBytesPerByte * value.bytes;
    if (has_tried_enough || !engine_.evictor().evict_one()) {
      return engine_.residency().can_move(value) && engine_.evictor().try_evict(value);
    }
  }
  return true;
}

// See Note [Plugs].
c10::DataPtr Compactor::take(Bytes bytes, IsWanted is_wanted, std::size_t most_plugs) {
  device::BlockCache& cache = device_.cache();
  Bytes room = most_in_use_ - device_.bytes_in_use() - cache.block_bytes(bytes);
  c10::SmallVector<Bytes, 8> plug_sizes;
  const device::BlockMap::Holes& holes = map().holes();
  auto hole = holes.lower_bound({cache.rounded(bytes), 0});
  for (; hole != holes.end() && !is_wanted({hole->second, hole->first}); ++hole) {
    room -= hole->first;
    if (room < 0 || plug_sizes.size() == most_plugs) return {};
    const bool is_exact = cache.rounded(hole->first) == hole->first;
    plug_sizes.push_back(is_exact ? hole->first : cache.largest_request(hole->first));
  }
  if (hole == holes.end() || room < 0) return {};

  // The allocator may order its holes a little differently, so each block's address is checked.
  const auto is_in_place = [&](const c10::DataPtr& block) {
    return is_wanted({address_of(block), cache.rounded(bytes)});
  };
  std::vector<c10::DataPtr> plugs;
  for (const Bytes size : plug_sizes) {
    c10::DataPtr plug = take_if_room(size);
    if (plug && !is_in_place(plug)) plugs.push_back(std::move(plug));
  }
  constexpr int kMostSurprises = 8;
  for (int surprises = 0; surprises < kMostSurprises; ++surprises) {
    c10::DataPtr block = take_if_room(bytes);
    if (!block || is_in_place(block)) return block;
    plugs.push_back(std::move(block));
  }
  return {};
}

c10::DataPtr Compactor::take_if_room(Bytes bytes) {
  if (bytes == 0 || device_.bytes_in_use() > most_in_use_ - device_.cache().block_bytes(bytes)) {
    return {};
  }
  c10::DataPtr block = device_.take_cached(bytes);
  device_.bytes_in_use();  // The peak is the allocator's, so it counts plugs too.
  return block;
}

}  // namespace dtr::runtime
