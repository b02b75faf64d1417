#include "runtime/card/block_finder.h"

#include <c10/util/ScopeExit.h>

#include "checkpoint_tensor/slot.h"

namespace dtr::runtime {

using checkpoint_tensor::Slot;

// A workspace that a library settles on is needed in every step, so it may displace at most half
// of what is evictable.
Bytes BlockFinder::room_for_workspace(Bytes cached) {
  if (engine_.limit() == engine::kNoLimit) return cached;
  const Bytes most = std::min(engine_.limit(), Card::usable(device_.ceiling()));
  return std::max<Bytes>(most - device_.bytes_in_use() + engine_.residency().evictable_bytes() / 2,
                         0);
}

void BlockFinder::pack_low(engine::Value& value) {
  if (!card_.is_gathered() || !value.is_resident() || !engine_.residency().can_move(value) ||
      Slot::of(value).stream != device_.current_stream()) {
    return;
  }
  engine_.residency().lock(value);
  const auto unlock = c10::make_scope_exit([&] { engine_.residency().unlock(value); });
  const locking::Interference interference;
  pack_low(Slot::of(value).buffer(), value.bytes);
  if (!interference.has_happened()) tenants_.note(value);
}

void BlockFinder::pack_low(c10::DataPtr& buffer, Bytes bytes) {
  if (!card_.is_gathered() || bytes <= device::BlockCache::kLargestSmallBlock ||
      !card_.should_pack(bytes) || device_.is_capturing()) {
    return;
  }
  const Bytes most = device_.cache().block_bytes(bytes);
  const locking::Interference interference;
  if (!engine_.evictor().make_room(most)) return;
  try {
    device::Device::Claim claim(device_, bytes, most);
    c10::DataPtr block = take_lowest(bytes);
    claim.commit();
    // Another thread may have taken the address meanwhile.
    if (block && !interference.has_happened()) device_.relocate(buffer, std::move(block), bytes);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // Another thread has taken the room. The block does no harm where it is, for now.
  }
}

c10::DataPtr BlockFinder::take_lowest(Bytes bytes) {
  if (!card_.is_packing() || !card_.should_pack(bytes) || device_.is_capturing()) return {};
  Compactor compactor = compactor_for(bytes, bytes);
  const device::BlockMap& map = device_.cache().large_blocks();
  const auto is_low = [&](device::Range hole) {
    const device::Segment* segment = map.segment_at(hole.address);
    return segment != nullptr && std::pair(segment->bytes, hole.address) < card_.floor();
  };
  // What has been packed before has often left holes again, as many such blocks do not last.
  if (c10::DataPtr block = compactor.take(is_low, Compactor::kFewPlugs)) return block;
  const auto window = compactor.windows().lowest(device_.cache().rounded(bytes), card_.floor());
  if (!window || !clear(compactor, *window)) return {};
  return compactor.take([&](device::Range hole) { return window->overlaps(hole) || is_low(hole); },
                        Compactor::kManyPlugs);
}

// If this gives nothing, the allocator asks the driver. Should it have to flush for that, enough of
// its segments are free by then.
c10::DataPtr BlockFinder::take_without_growing(Bytes bytes) {
  if (card_.limit() == engine::kNoLimit || device_.is_capturing()) return {};
  const Bytes ceiling = device_.ceiling();
  const Bytes grown = device_.reserved_bytes() + device_.cache().segment_bytes(bytes);
  const Bytes target = card_.cache_target(ceiling);
  // What gathering has left of the card is for small blocks and other streams.
  const bool has_its_share = card_.serves_from_gathered(bytes) && grown > target / 4 * 3;
  const bool is_guest = card_.is_gathered() && !card_.serves_from_gathered(bytes);
  const bool may_use_all = bytes <= device::BlockCache::kLargestSmallBlock || is_guest;
  if (!has_its_share && grown <= (may_use_all ? ceiling : target)) return {};
  const Bytes unmovable = device_.bytes_in_use() - engine_.residency().evictable_bytes();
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

c10::DataPtr BlockFinder::take_cheapest(Bytes bytes, Means means) {
  Compactor compactor = compactor_for(bytes, bytes);
  const auto window = compactor.windows().cheapest(device_.cache().rounded(bytes));
  return window && clear(compactor, *window, means) ? device_.take_cached(bytes) : c10::DataPtr();
}

std::optional<c10::DataPtr> BlockFinder::recover_from_failure(Bytes bytes, int attempt) {
  const Bytes movable = device_.is_capturing() ? 0 : engine_.residency().evictable_bytes();
  const Bytes unclaimed = device_.bytes_in_use() - device_.cache().block_bytes(bytes);
  if (movable == 0 || unclaimed + bytes - movable > device_.ceiling()) return std::nullopt;
  ++scopes_.unreported().retries;
  if (device_.cache().shows_blocks()) {
    if (c10::DataPtr block = take_cheapest(bytes, Means::kMoveOrEvict)) return block;
  }
  // Freed blocks may lie too scattered for the request, so each attempt frees twice as much.
  constexpr int kLastDoubling = 16;
  const Bytes enough = engine_.resident_bytes() - (bytes << std::min(attempt, kLastDoubling));
  bool evicted = false;
  while (engine_.resident_bytes() > enough && engine_.evictor().evict_one()) evicted = true;
  return evicted ? std::optional(c10::DataPtr()) : std::nullopt;
}

// The compactor works on the segments that serve requests of `pool` bytes. Room has been claimed
// for the request, and its copies may use that room until the request is served.
Compactor BlockFinder::compactor_for(Bytes request, Bytes pool) {
  const Bytes claim = device_.cache().block_bytes(request);
  return {engine_, device_, tenants_, pool,
          card_.limit() + std::min(claim, engine::kNoLimit - card_.limit())};
}

bool BlockFinder::clear(Compactor& compactor, device::Range window, Means means) {
  const bool cleared = compactor.clear({&window, 1}, means);
  restore_claim();
  return cleared;
}

// A value that has moved may lie in a larger block now, and so in the room that was claimed.
void BlockFinder::restore_claim() {
  while (device_.bytes_in_use() > card_.limit() && engine_.evictor().evict_one()) {
  }
}

// Clears segments of `bytes` in all, for the next flush to give back.
bool BlockFinder::clear_segments(Bytes bytes, Bytes request) {
  Compactor compactor = compactor_for(request, device::BlockCache::kLargestSmallBlock + 1);
  const auto windows = compactor.windows().releasable(bytes);
  const bool cleared = !windows.empty() && compactor.clear(windows, Means::kMoveOrEvict);
  restore_claim();
  return cleared;
}

}  // namespace dtr::runtime
