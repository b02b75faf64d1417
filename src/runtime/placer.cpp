#include "runtime/placer.h"

#include <c10/util/ScopeExit.h>

#include "checkpoint_tensor/kernel_scope.h"
#include "checkpoint_tensor/slot.h"
#include "device/stopwatch.h"
#include "engine/contract.h"
#include "locking/lock.h"
#include "runtime/convolutions.h"

namespace dtr::runtime {
namespace {

using checkpoint_tensor::KernelScope;
using checkpoint_tensor::Slot;

constexpr Bytes kLargestSmallBlock = device::BlockCache::kLargestSmallBlock;

}  // namespace

c10::DataPtr Placer::supply(Bytes bytes) {
  try {
    device::Stopwatch::pause_this_threads();
    device::MeteredDevice::Claim claim(device_, bytes, device_.cache().block_bytes(bytes));
    c10::DataPtr block = find_block(bytes);
    claim.commit();
    device::Stopwatch::resume_this_threads();
    return block;
  } catch (const std::exception&) {
    KernelScope::note_shortage(std::current_exception(), KernelScope::Shortage::kOfDevice);
    rethrow_shortage(engine_, scopes_, device_);
  }
}

// A workspace that a library settles on is needed in every step, so it may displace at most half
// of what is evictable.
Bytes Placer::room_for_workspace(Bytes cached) {
  const auto lock = device_.lock_for_allocation();
  if (!lock || engine_.limit() == engine::kNoLimit) return cached;
  const Bytes most = std::min(engine_.limit(), Card::usable(device_.ceiling()));
  return std::max<Bytes>(most - device_.bytes_in_use() + engine_.evictable_bytes() / 2, 0);
}

void Placer::pack_low(engine::Value& value) {
  if (!card_.is_gathered() || !value.resident || !engine_.can_move(value) ||
      Slot::of(value).stream != device_.current_stream()) {
    return;
  }
  engine_.await_store(value);
  engine_.lock(value);
  const auto unlock = c10::make_scope_exit([&] { engine_.unlock(value); });
  pack_low(Slot::of(value).buffer(), value.bytes);
  tenants_.note(value);
}

void Placer::pack_low(c10::DataPtr& buffer, Bytes bytes) {
  DTR_REQUIRE(locking::is_locked());
  if (!card_.is_gathered() || bytes <= kLargestSmallBlock || !card_.should_pack(bytes) ||
      device_.is_capturing()) {
    return;
  }
  const Bytes most = device_.cache().block_bytes(bytes);
  if (!engine_.make_room(most)) return;
  try {
    device::MeteredDevice::Claim claim(device_, bytes, most);
    c10::DataPtr block = take_lowest(bytes);
    claim.commit();
    if (block) device_.relocate(buffer, std::move(block), bytes);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // Another thread has taken the room. The block does no harm where it is, for now.
  }
}

c10::DataPtr Placer::find_block(Bytes bytes) {
  if (!device_.cache().shows_blocks()) return allocate_or_evict(bytes);
  c10::DataPtr block;
  card_.note_request(bytes);
  if (card_.is_packing() && bytes > kLargestSmallBlock && !KernelScope::is_recorded()) {
    block = take_lowest(bytes);
  }
  if (!block) block = device_.take_cached(bytes);
  if (!block) block = take_without_growing(bytes);
  return block ? std::move(block) : allocate_or_evict(bytes);
}

c10::DataPtr Placer::take_lowest(Bytes bytes) {
  const auto lock = device_.lock_for_allocation();
  if (!lock || !card_.is_packing() || !card_.should_pack(bytes) || device_.is_capturing())
    return {};
  Compactor compactor = compactor_for(bytes, bytes);
  const device::BlockMap& map = device_.cache().large_blocks();
  const auto is_low = [&](device::Range hole) {
    const device::Segment* segment = map.segment_at(hole.address);
    return segment != nullptr && std::pair(segment->bytes, hole.address) < card_.floor();
  };
  // What has been packed before has often left holes again, as many such blocks do not last.
  if (c10::DataPtr block = compactor.take(is_low)) return block;
  const auto window = compactor.windows().lowest(device_.cache().rounded(bytes), card_.floor());
  if (!window || !clear(compactor, *window)) return {};
  return compactor.take([&](device::Range hole) { return window->overlaps(hole) || is_low(hole); });
}

// If this gives nothing, the allocator asks the driver. Should it have to flush for that, enough of
// its segments are free by then.
c10::DataPtr Placer::take_without_growing(Bytes bytes) {
  const auto lock = device_.lock_for_allocation();
  if (!lock || card_.limit() == engine::kNoLimit || device_.is_capturing()) return {};
  const Bytes ceiling = device_.ceiling();
  const Bytes grown = device_.reserved_bytes() + device_.cache().segment_bytes(bytes);
  const Bytes target = card_.cache_target(ceiling);
  // What gathering has left of the card is for small blocks and other streams.
  const bool has_its_share = card_.serves_from_gathered(bytes) && grown > target / 4 * 3;
  const bool is_guest = card_.is_gathered() && !card_.serves_from_gathered(bytes);
  const bool may_use_all = bytes <= kLargestSmallBlock || is_guest;
  if (!has_its_share && grown <= (may_use_all ? ceiling : target)) return {};
  const Bytes unmovable = device_.bytes_in_use() - engine_.evictable_bytes();
  if (unmovable > ceiling) return {};

  card_.note_miss(ceiling, unmovable);
  // A little more than the target is better than an eviction.
  const bool can_grow =
      !has_its_share && grown <= std::min(Card::usable(ceiling), target + target / 32);
  if (c10::DataPtr block = take_cheapest(bytes, can_grow ? Means::kMove : Means::kMoveOrEvict)) {
    return block;
  }
  if (!can_grow) card_.note_no_window(bytes, /*flushes=*/grown > ceiling);
  if (grown <= ceiling) return {};
  if (!clear_segments(grown - Card::usable(ceiling), bytes)) clear_segments(grown - ceiling, bytes);
  return {};
}

c10::DataPtr Placer::take_cheapest(Bytes bytes, Means means) {
  Compactor compactor = compactor_for(bytes, bytes);
  const auto window = compactor.windows().cheapest(device_.cache().rounded(bytes));
  return window && clear(compactor, *window, means) ? device_.take_cached(bytes) : c10::DataPtr();
}

c10::DataPtr Placer::allocate_or_evict(Bytes bytes) {
  for (int attempt = 0;; ++attempt) {
    try {
      return device_.allocate(bytes);
    } catch (const c10::OutOfMemoryError&) {
      const auto lock = device_.lock_for_allocation();
      const Bytes movable = !lock || device_.is_capturing() ? 0 : engine_.evictable_bytes();
      const Bytes unclaimed = device_.bytes_in_use() - device_.cache().block_bytes(bytes);
      if (movable == 0 || unclaimed + bytes - movable > device_.ceiling()) throw;
      ++scopes_.unreported().retries;
      if (device_.cache().shows_blocks()) {
        if (c10::DataPtr block = take_cheapest(bytes, Means::kMoveOrEvict)) return block;
      }
      // Freed blocks may lie too scattered for the request, so each attempt frees twice as much.
      constexpr int kLastDoubling = 16;
      const Bytes resident = engine_.resident_bytes();
      const Bytes enough = resident - (bytes << std::min(attempt, kLastDoubling));
      bool evicted = false;
      while (engine_.resident_bytes() > enough && engine_.evict_one()) evicted = true;
      if (!evicted) throw;
    }
  }
}

// It works on the segments that serve requests of `pool` bytes. The request's claim counts as in
// use, but is the compactor's to use until the request is served.
Compactor Placer::compactor_for(Bytes request, Bytes pool) {
  const Bytes claim = device_.cache().block_bytes(request);
  return {engine_, device_, tenants_, pool,
          card_.limit() + std::min(claim, engine::kNoLimit - card_.limit())};
}

bool Placer::clear(Compactor& compactor, device::Range window, Means means) {
  const bool cleared = compactor.clear({&window, 1}, means);
  restore_claim();
  return cleared;
}

// A value that has moved may lie in a larger block now, and so in the room that was claimed.
void Placer::restore_claim() {
  while (device_.bytes_in_use() > card_.limit() && engine_.evict_one()) {
  }
}

// Clears segments of `bytes` in all, for the next flush to give back.
bool Placer::clear_segments(Bytes bytes, Bytes request) {
  Compactor compactor = compactor_for(request, kLargestSmallBlock + 1);
  const auto windows = compactor.windows().releasable(bytes);
  const bool cleared = !windows.empty() && compactor.clear(windows, Means::kMoveOrEvict);
  restore_claim();
  return cleared;
}

}  // namespace dtr::runtime
