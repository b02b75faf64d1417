#include "checkpoint_tensor/card.h"

#include "checkpoint_tensor/held_inputs.h"

namespace dtr::checkpoint_tensor {
namespace {

constexpr Bytes kCardParts = 64;
constexpr Bytes kLeastLargeBlock = device::BlockCache::kLargestSmallBlock + 1;

bool is_near(Bytes a, Bytes b, Bytes parts) { return std::abs(a - b) <= b / parts; }

}  // namespace

Bytes Card::limit() const {
  const Scope* scope = scopes_.governing();
  return scope != nullptr ? std::max(scope->settings.limit, engine_.limit()) : engine::kNoLimit;
}

// One part of the card is left to small blocks, to libraries such as NCCL, and to other processes.
Bytes Card::usable(Bytes ceiling) { return ceiling - ceiling / kCardParts; }

Bytes Card::cache_target(Bytes ceiling) const {
  constexpr Bytes kLeastExcess = Bytes{256} << 20;
  const Bytes allowed = std::min(limit(), ceiling);
  return std::min(usable(ceiling), allowed + std::max(allowed / 16, kLeastExcess));
}

Bytes Card::choose_working_limit() {
  crowded_ = false;
  if (limit() == engine::kNoLimit) return limit();
  if (reached_target_ == 0 && !scopes_.governing()->settings.automatic) return limit();

  // Each change of the engine's limit costs it its plans, so small changes of the card are ignored.
  const Bytes ceiling = device_.ceiling();
  if (!is_near(ceiling, steady_ceiling_, 2 * kCardParts)) steady_ceiling_ = ceiling;
  crowded_ = is_near(cache_target(ceiling), reached_target_, 8);
  const int margin = crowded_ ? margin_parts_ : kFirstMargin;
  if (margin == 0) return limit();
  return std::min(limit(), usable(steady_ceiling_) - margin * (steady_ceiling_ / kCardParts));
}

void Card::become_crowded(Bytes ceiling) {
  if (std::exchange(crowded_, true)) return;
  reached_target_ = cache_target(ceiling);
  steady_ceiling_ = ceiling;
  gathered_ = false;
  most_unmovable_ = 0;
  margin_parts_ = kFirstMargin;
  least_for_edge_ = engine::kNoLimit;
}

void Card::note_miss(Bytes ceiling, Bytes unmovable) {
  become_crowded(ceiling);
  most_unmovable_ = std::max(most_unmovable_, unmovable);
}

void Card::begin_step() {
  after_forward_ = false;
  evictions_before_ = engine_.counters().evictions;
  const bool margin_was_short =
      std::exchange(evicted_against_plan_, 0) > steady_ceiling_ / kCardParts;
  if (margin_was_short && margin_parts_ > 0) {
    margin_parts_ = std::min(margin_parts_ + 1, kLargestMargin);
  }
}

void Card::begin_forward() {
  if (!crowded_ || !device_.cache().splits_all_segments() || device_.is_capturing()) return;
  gather_segments(/*flush=*/!gathered_ || device_.flushes() != flushes_when_gathered_);
  gathered_ = true;
  flushes_when_gathered_ = device_.flushes();

  // Wherever an operator's few inputs of less than this lie, the gaps between them hold its result.
  Bytes largest = 0;
  for (const auto& segment : large_segments()) {
    largest = std::max(largest, device::size_of(segment.blocks));
  }
  const Bytes spare = device_.reserved_bytes() - most_unmovable_;
  least_for_edge_ = std::max(std::clamp(spare / 4, largest / 32, largest / 6), kLeastLargeBlock);
}

// A gradient, and each moment of an optimizer, is as large as its weight.
void Card::begin_backward() {
  if (!crowded_) return;
  weight_sizes_.clear();
  for (const engine::Value* value : engine_.values()) {
    if (value->external) weight_sizes_.insert(HeldInputs::bytes_of(*value));
  }
  after_forward_ = true;
}

// A cache that is near its target would reach it some steps later. It is better gathered now.
void Card::end_step() {
  if (crowded_ || !device_.cache().shows_blocks() || limit() == engine::kNoLimit) return;
  const bool evicted = engine_.counters().evictions != evictions_before_;
  if ((!evicted && !scopes_.governing()->settings.automatic) || device_.is_capturing()) return;
  const Bytes ceiling = device_.ceiling();
  if (device_.reserved_bytes() > cache_target(ceiling) / 4 * 3) become_crowded(ceiling);
}

bool Card::would_tie_down(const device::Segment& segment, Bytes request) const {
  return !gathered_ && !segment.expandable && device_.cache().splits_all_segments() &&
         device::size_of(segment.blocks) >= std::max(2 * request, 2 * steady_ceiling_ / kCardParts);
}

// Without a flush, this takes up the room that the program's own empty_cache() has left.
void Card::gather_segments(bool flush) {
  const auto bytes_of_other_pools = [&] {
    Bytes bytes = device_.reserved_bytes();
    for (const auto& segment : large_segments()) bytes -= device::size_of(segment.blocks);
    return bytes;
  };
  Bytes owed = 0;  // Small blocks and other streams will want their segments back.
  if (flush) {
    owed = bytes_of_other_pools();
    device_.empty_cache();
    owed -= bytes_of_other_pools();
  }
  // The segment is taken by allocating it, so that too must keep to the limit.
  const Bytes room = std::min(cache_target(device_.ceiling()) - device_.reserved_bytes() - owed,
                              limit() - device_.bytes_in_use());
  if (room < cache_target(steady_ceiling_) / (flush ? kCardParts : 4)) return;
  const Bytes page = device_.cache().segment_bytes(kLeastLargeBlock);
  const Bytes request = device_.cache().largest_request(room - page);
  if (request == 0) return;
  try {
    const c10::DataPtr segment = device_.allocate(request);
    device_.bytes_in_use();                 // The peak is the allocator's, so it counts this too.
  } catch (const c10::OutOfMemoryError&) {  // NOLINT(bugprone-empty-catch)
    // Another process has taken the room. The step takes segments as it goes.
  }
}

std::vector<device::Segment> Card::large_segments() {
  return device_.cache().segments_for(kLeastLargeBlock);
}

}  // namespace dtr::checkpoint_tensor
