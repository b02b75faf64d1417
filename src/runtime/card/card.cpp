#include "runtime/card/card.h"

#include "checkpoint_tensor/held_inputs.h"
#include "checkpoint_tensor/slot.h"
#include "runtime/card/tenants.h"
#include "runtime/scope/autograd_clock.h"

namespace dtr::runtime {
namespace {

using checkpoint_tensor::HeldInputs;
using checkpoint_tensor::Slot;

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

  // Each change of the engine's limit makes it plan again, so small changes of the card are
  // ignored.
  const Bytes ceiling = device_.ceiling();
  if (!is_near(ceiling, steady_ceiling_, 2 * kCardParts)) steady_ceiling_ = ceiling;
  crowded_ = is_near(cache_target(ceiling), reached_target_, 8);
  if (crowded_ && !keeps_margin_) return limit();
  constexpr Bytes kMarginParts = 32;
  return std::min(limit(), usable(steady_ceiling_) - steady_ceiling_ / kMarginParts);
}

void Card::become_crowded(Bytes ceiling) {
  if (crowded_.exchange(true)) return;
  reached_target_ = cache_target(ceiling);
  steady_ceiling_ = ceiling;
  gathered_ = false;
  most_unmovable_ = shortfall_of_others_ = 0;
  keeps_margin_ = true;
  packs_ = reached_target_ > usable(ceiling) / 3 * 2;
}

void Card::note_miss(Bytes ceiling, Bytes unmovable) {
  become_crowded(ceiling);
  most_unmovable_ = std::max(most_unmovable_, unmovable - resting_);
}

bool Card::serves_from_gathered(Bytes request) const {
  return is_gathered() && request >= kLeastLargeBlock &&
         device_.current_stream() == gathered_stream_;
}

void Card::note_no_window(Bytes request, bool flushes) {
  if (serves_from_gathered(request) && !packs_.exchange(true)) gathers_anew_ = true;
  if (flushes && serves_from_gathered(request)) has_lacked_a_window_ = true;
  if (!flushes || !is_gathered() || serves_from_gathered(request)) return;
  // At least one part of the card, so that a few steps are enough to learn it.
  const Bytes more = std::max(2 * request, steady_ceiling_ / kCardParts);
  shortfall_of_others_ = std::min(shortfall_of_others_ + more, steady_ceiling_ / 4);
}

void Card::begin_step() {
  if (std::exchange(after_forward_, false)) review_last_step();
  // Any hole will do in the small segments that gathering has left.
  floor_ = {is_gathered() ? reached_target_ / kCardParts : 0, 0};
}

bool Card::may_gather() const {
  return crowded_ && was_pressed_ && device_.cache().splits_all_segments() &&
         !device_.is_capturing();
}

bool Card::wants_constants_gone() const {
  return (!gathered_ || has_lacked_a_window_) && engine_.idle_constants().are_leaving() &&
         may_gather();
}

void Card::begin_forward() {
  resting_ = device_.bytes_in_use();
  if (!crowded_) return;
  // The program has gone on to another model. Its optimizer state is yet to be made, and would cut
  // the large segments if they were gathered now. So all is learned anew.
  if (has_lost_its_model()) {
    reached_target_ = 0;
    crowded_ = was_pressed_ = false;
    last_largest_request_ = 0;
    some_weights_.clear();
  }
  if (!may_gather()) return;
  const bool has_flushed = device_.flushes() != flushes_when_gathered_;
  gather_segments(/*flush=*/!gathered_ || has_flushed || gathers_anew_);
  gathered_ = true;
  gathers_anew_ = has_lacked_a_window_ = false;
  floor_ = {reached_target_ / kCardParts, 0};
  gathered_stream_ = device_.current_stream();
  flushes_when_gathered_ = device_.flushes();
}

// Blocks of such a tensor's size are packed, which may take a copy. So other sizes are left out.
bool Card::may_get_a_gradient(const engine::Value& value) const {
  if (!value.is_external() && !value.is_offloadable()) return false;
  const Role* role =
      roles_.find(value.is_external() ? HeldInputs::storage_of(value).unsafeGetStorageImpl()
                                      : Slot::of(value).storage());
  if (role != nullptr) return role->is_trained;
  return value.is_external() && HeldInputs::was_read_as_trained_leaf(value);
}

void Card::begin_backward(bool gradients_leave) {
  after_forward_ = true;
  last_limit_ = limit();
  if (!crowded_ && engine_.counters().evictions == evictions_before_) return;
  constexpr std::size_t kOneWeightIn = 8;
  weight_sizes_.clear();
  some_weights_.clear();
  std::size_t held = 0;
  for (const engine::Value* value : engine_.values()) {
    if (may_get_a_gradient(*value)) {
      weight_sizes_[value->is_external() ? HeldInputs::bytes_of(*value) : value->bytes] |=
          value->is_external() || !gradients_leave;
    }
    if (!value->is_external() && !value->is_offloadable()) continue;
    c10::StorageImpl* storage = value->is_external()
                                    ? HeldInputs::storage_of(*value).unsafeGetStorageImpl()
                                    : Slot::of(*value).storage();
    if (storage != nullptr && held++ % kOneWeightIn == 0)
      some_weights_.push_back(checkpoint_tensor::weak_reference_to(*storage));
  }
}

// If values are evicted or shapes change, the cache goes on growing. So once it is near its target,
// the next step gathers, and does not wait for a request to fail. If the steps are all alike and
// evict nothing, the cache is left as plain PyTorch has it.
void Card::review_last_step() {
  const bool evicted = engine_.counters().evictions != evictions_before_;
  evictions_before_ = engine_.counters().evictions;
  const Bytes before = std::exchange(last_largest_request_, largest_request_.exchange(0));
  const bool varied = before != 0 && before != last_largest_request_;
  was_pressed_ = evicted;
  if (!(evicted || varied) || limit() == engine::kNoLimit || !is_near(limit(), last_limit_, 8) ||
      !device_.cache().shows_blocks() || device_.is_capturing()) {
    return;
  }
  const Bytes ceiling = device_.ceiling();
  const Bytes target = evicted ? cache_target(ceiling) : usable(ceiling);
  if (device_.reserved_bytes() <= target / 4 * 3) return;
  was_pressed_ = true;
  become_crowded(ceiling);
}

// The samples include batches, which are gone after every step. So one that is gone means nothing,
// and the model counts as gone only if all are.
bool Card::has_lost_its_model() const {
  return !some_weights_.empty() &&
         std::ranges::all_of(some_weights_, [](const auto& weight) { return weight.expired(); });
}

// A gradient, and each moment of an optimizer, is as large as its weight. The other blocks of a
// backward pass are soon gone.
bool Card::should_pack(Bytes request) const {
  if (!packs_) return false;
  const auto weight = weight_sizes_.find(request);
  if (after_forward_ && weight != weight_sizes_.end()) return weight->second || !is_in_backward();
  return gathered_ && !is_in_backward();
}

// Without a flush, this takes up the room that the program's own empty_cache() has left.
void Card::gather_segments(bool flush) {
  const auto bytes_of_other_pools = [&] {
    return device_.reserved_bytes() - device_.cache().large_blocks().bytes();
  };
  Bytes owed = 0;  // Small blocks and other streams will want their segments back, and more.
  if (flush) {
    owed = bytes_of_other_pools();
    device_.empty_cache();
    owed += owed / 4 + shortfall_of_others_ - bytes_of_other_pools();
  }
  // Segments are taken by allocating them, so that too must keep to the limit.
  const Bytes room = std::min(cache_target(device_.ceiling()) - device_.reserved_bytes() - owed,
                              limit() - device_.bytes_in_use());
  if (room < cache_target(steady_ceiling_) / (flush ? kCardParts : 4)) return;
  try {
    if (allocates_from_default_pool()) take_segments(room);
  } catch (const c10::OutOfMemoryError&) {  // NOLINT(bugprone-empty-catch)
    // Another process has taken the room. The step takes segments as it goes.
  }
}

// The segments hold as many of the step's largest blocks as a single one would.
void Card::take_segments(Bytes bytes) {
  constexpr Bytes kMostSegments = 3;
  const Bytes page = device_.cache().segment_bytes(kLeastLargeBlock);
  const Bytes unit = device_.cache().block_bytes(last_largest_request_) + 2 * page;
  const Bytes units = bytes / unit;
  const bool is_tight = bytes < 2 * most_unmovable_;
  const Bytes count = is_tight ? 1 : std::clamp<Bytes>(units, 1, kMostSegments);
  std::vector<c10::DataPtr> segments;
  for (Bytes i = 0; i < count; ++i) {
    const Bytes size = (units + i) / count * unit + bytes % unit / count;
    const Bytes request = device_.cache().largest_request(size - page);
    if (request > 0) segments.push_back(device_.allocate(request));
  }
  device_.bytes_in_use();  // The peak is the allocator's, so it counts these too.
}

// Within use_mem_pool it does not, and that pool would never give the segments back.
bool Card::allocates_from_default_pool() {
  const c10::DataPtr probe = device_.allocate(kLeastLargeBlock);
  return device_.cache().large_blocks().segment_at(address_of(probe)) != nullptr;
}

}  // namespace dtr::runtime
