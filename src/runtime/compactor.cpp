#include "runtime/compactor.h"

#include <algorithm>

#include "checkpoint_tensor/slot.h"
#include "engine/contract.h"

namespace dtr::runtime {
namespace {

using checkpoint_tensor::Slot;
using device::Address;
using device::Block;
using device::Window;

Address address_of(const c10::DataPtr& buffer) { return reinterpret_cast<Address>(buffer.get()); }

}  // namespace

Compactor::Compactor(engine::Engine& engine, device::Accelerator& device, Bytes request,
                     Bytes most_in_use)
    : engine_(engine),
      device_(device),
      request_(request),
      most_in_use_(most_in_use),
      segments_(device.cache().segments_for(request)) {
  DTR_REQUIRE(locking::is_locked());
  const auto stream = device.current_stream();
  std::vector<Address> being_stored;
  Bytes spare_bytes = 0;
  for (engine::Value* value : engine.values()) {
    if (!engine.can_move(*value) || Slot::of(*value).stream != stream) continue;
    const Address address = address_of(Slot::of(*value).buffer());
    movable_.emplace(address, value);
    if (engine.is_being_stored(*value)) {
      being_stored.push_back(address);
    } else if (engine.is_spare(*value)) {
      spare_bytes += value->bytes;
    }
  }
  // Clearing such a block would wait for the link, so it stays while others can make way.
  if (spare_bytes >= request) {
    for (const Address address : being_stored) movable_.erase(address);
  }
  for (device::Segment& segment : segments_) {
    for (Block& block : segment.blocks) {
      const auto found = movable_.find(block.address);
      if (found == movable_.end()) continue;
      block.state = engine.is_spare(*found->second) ? Block::State::kSpare : Block::State::kMovable;
    }
  }
}

bool Compactor::clear(std::span<const Window> windows, Means means) {
  std::vector<engine::Value*> tenants;
  for (const Window window : windows) {
    for (const Block& block : window) {
      if (block.state == Block::State::kFree) continue;
      DTR_REQUIRE(movable_.count(block.address) != 0);
      tenants.push_back(movable_[block.address]);
    }
  }
  // The largest have the fewest holes to choose from.
  std::ranges::stable_sort(tenants, std::greater<>(), &engine::Value::bytes);
  const bool cleared = std::ranges::all_of(tenants, [&](engine::Value* value) {
    return means == Means::kMove ? move(*value, windows) : move_or_evict(*value, windows);
  });
  plugs_.clear();
  return cleared;
}

c10::DataPtr Compactor::take_lower(Window window) {
  c10::DataPtr block =
      take(request_, [&](Address address) { return device::overlaps(window, address, request_); });
  plugs_.clear();
  return block;
}

// The allocator splits a block from its lower end, so that end gets a plug first.
c10::DataPtr Compactor::take_upper(Window window) {
  for (const device::Segment& segment : device_.cache().segments_for(request_)) {
    for (const Block& block : segment.blocks) {
      if (block.state != Block::State::kFree ||
          !device::overlaps({&block, 1}, window.back().address, 1)) {
        continue;
      }
      const Bytes needed = device_.cache().block_bytes(request_);
      const Bytes room = most_in_use_ - device_.bytes_in_use() - needed;
      const Bytes excess = device_.cache().largest_request(std::min(block.bytes - needed, room));
      if (excess > 0) {
        plugs_.push_back(take(excess, [&](Address address) { return address == block.address; }));
      }
      return take_lower({&block, 1});
    }
  }
  return {};
}

c10::DataPtr Compactor::take_from_driver() {
  take(request_, [](Address /*address*/) { return false; });
  const bool fits = device_.bytes_in_use() <= most_in_use_ - device_.cache().block_bytes(request_);
  c10::DataPtr block = fits ? device_.allocate(request_) : c10::DataPtr();
  device_.bytes_in_use();  // The peak is the allocator's, so it counts the plugs too.
  plugs_.clear();
  return block;
}

bool Compactor::move(engine::Value& value, std::span<const Window> windows) {
  if (!value.resident || engine_.is_spare(value)) return engine_.evict_for_its_place(value);
  c10::DataPtr target = take(value.bytes, [&](Address address) {
    return std::ranges::none_of(
        windows, [&](Window w) { return device::overlaps(w, address, value.bytes); });
  });
  if (!target) return false;
  engine_.await_store(value);
  device_.relocate(Slot::of(value).buffer(), std::move(target), value.bytes);
  return true;
}

// The policy knows better than the layout what is cheap to lose, so its victims go first, in the
// hope of a hole for the value.
bool Compactor::move_or_evict(engine::Value& value, std::span<const Window> windows) {
  constexpr Bytes kVictimBytesPerByte = 2;
  const Bytes enough = engine_.resident_bytes() - kVictimBytesPerByte * value.bytes;
  if (move(value, windows)) return true;
  if (engine_.is_planned_to_stay(value)) forced_bytes_ += value.bytes;
  do {
    if (engine_.resident_bytes() <= enough || !engine_.evict_one()) {
      return engine_.evict_for_its_place(value);
    }
  } while (!move(value, windows));
  return true;
}

// See Note [Plugs].
c10::DataPtr Compactor::take(Bytes bytes, c10::function_ref<bool(Address)> is_wanted) {
  const Bytes most = most_in_use_ - device_.cache().block_bytes(bytes);
  for (Bytes in_use = device_.bytes_in_use(); in_use <= most;) {
    c10::DataPtr block = device_.take_cached(bytes);
    if (!block) break;
    in_use = device_.bytes_in_use();
    if (is_wanted(address_of(block))) return block;
    plugs_.push_back(std::move(block));
  }
  return {};
}

}  // namespace dtr::runtime
