#include "device/accelerator.h"

#include <c10/core/DeviceGuard.h>

#include "device/raw_tensor.h"
#include "engine/contract.h"

namespace dtr::device {
namespace {

constexpr auto kAllPools = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);

// All that we keep for one type of device.
struct Backend {
  MakeBlockCache make_cache = nullptr;
  std::array<std::atomic<Accelerator*>, std::numeric_limits<c10::DeviceIndex>::max() + 1> devices{};
};
constinit std::array<Backend, c10::COMPILE_TIME_MAX_DEVICE_TYPES> backends;

Backend& backend_of(c10::DeviceType type) { return backends[static_cast<std::size_t>(type)]; }

// For a count of the allocator's, which the user can reset. Updates `last`.
std::int64_t growth_of(std::int64_t& last, std::int64_t now) {
  const std::int64_t before = std::exchange(last, now);
  return now > before ? now - before : now;
}

c10::DeviceAllocator& find_allocator(c10::Device id) {
  auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(id.type()));
  // A pluggable allocator leaves PyTorch's own in its place here, but never starts it.
  TORCH_CHECK_VALUE(allocator != nullptr && allocator->initialized(),
                    "torch_dtr cannot hold a limit on ", id,
                    ", whose allocator keeps no statistics; use PyTorch's caching allocator");
  const auto count = [&] {
    return allocator->getDeviceStats(id.index()).allocated_bytes[kAllPools].current;
  };
  if (count() == 0) {
    const c10::DeviceGuard guard(id);
    const c10::DataPtr probe = allocator->allocate(1);
    TORCH_CHECK_VALUE(count() > 0, "torch_dtr cannot hold a limit on ", id,
                      ", whose allocator does not count its blocks; unset "
                      "PYTORCH_NO_CUDA_MEMORY_CACHING, and leave the caching allocator on");
  }
  return *allocator;
}

}  // namespace

void register_block_cache(c10::DeviceType type, MakeBlockCache make) {
  backend_of(type).make_cache = make;
}

Accelerator::Accelerator(c10::Device id)
    : Device(id, Frees::kUnseen), allocator_(find_allocator(id)), backend_(id.type()) {
  DTR_REQUIRE(id.has_index());
  Backend& backend = backend_of(id.type());
  cache_ = backend.make_cache != nullptr ? backend.make_cache(id) : std::make_unique<BlockCache>();
  backend.devices[id.index()] = this;
}

Accelerator* Accelerator::find(c10::Device id) {
  return id.has_index() ? backend_of(id.type()).devices[id.index()].load() : nullptr;
}

Supplier* Accelerator::supplier_of(c10::Device id) {
  const Accelerator* device = find(id);
  return device != nullptr ? device->supplier_.load() : nullptr;
}

c10::DataPtr Accelerator::allocate(Bytes bytes) {
  try {
    return unhooked_allocate_.load()(&allocator_, bytes);
  } catch (const c10::OutOfMemoryError&) {
    ++own_failures_;
    throw;
  }
}

c10::DataPtr Accelerator::take_cached(Bytes bytes) {
  return cache_->take_cached([&] { return allocate(bytes); });
}

std::optional<Bytes> Accelerator::count_elsewhere() {
  if (!cache_->take_may_have_changed()) return std::nullopt;
  const auto statistics = allocator_.getDeviceStats(id().index());
  reserved_ = statistics.reserved_bytes[kAllPools].current;
  reserved_peak_ = std::max(reserved_peak_, reserved_);
  if (statistics.num_alloc_retries != allocators_flushes_) {
    flushes_ += growth_of(allocators_flushes_, statistics.num_alloc_retries);
  }
  if (statistics.num_ooms != allocators_failures_) {
    const std::int64_t failures = growth_of(allocators_failures_, statistics.num_ooms);
    if (failures > own_failures_.exchange(0)) note_failure_shown();
  }
  return statistics.allocated_bytes[kAllPools].current;
}

Bytes Accelerator::reserved_bytes() {
  const std::scoped_lock lock(mutex_);
  recount(lock);
  return reserved_;
}

Bytes Accelerator::ceiling() {
  const auto [unreserved, total] = allocator_.getMemoryInfo(id().index());
  const auto allowed = static_cast<Bytes>(cache_->allowed_share() * static_cast<double>(total));
  return std::min(reserved_bytes() + static_cast<Bytes>(unreserved), allowed);
}

Bytes Accelerator::total_bytes() {
  return static_cast<Bytes>(allocator_.getMemoryInfo(id().index()).second);
}

Bytes Accelerator::capacity() {
  // Libraries load their kernels as they go. That must not move the limit, or no plan would last.
  constexpr Bytes kSpareParts = 256;
  const Bytes most = ceiling();
  const Bytes spare = most / kSpareParts;
  if (capacity_ >= most || capacity_ < most - 2 * spare) capacity_ = most - spare;
  return capacity_;
}

void Accelerator::take_figures(Stats& stats) {
  Device::take_figures(stats);
  const std::scoped_lock lock(mutex_);
  stats.reserved_peak_bytes = std::exchange(reserved_peak_, reserved_);
  stats.cache_flushes = flushes_ - std::exchange(reported_flushes_, flushes_);
}

// cuBLASLt chooses its kernel by the alignment of its operands, up to this.
Bytes Accelerator::alignment() const { return 256; }

c10::DataPtr Accelerator::make_buffer(Bytes bytes) {
  const c10::DeviceGuard guard(id());
  return allocator_.allocate(bytes);
}

bool Accelerator::has_allocated(const c10::DataPtr& buffer) const {
  return buffer.get_deleter() == allocator_.raw_deleter();
}

c10::DataPtr Accelerator::copy(const void* source, Bytes bytes, Bytes padding) {
  const c10::DeviceGuard guard(id());
  c10::DataPtr buffer = make_buffer(padding + bytes);
  copy_into(buffer, source, bytes, padding);
  return buffer;
}

void Accelerator::relocate(c10::DataPtr& buffer, c10::DataPtr block, Bytes bytes) {
  copy_into(block, buffer.get(), bytes, 0);
  buffer = std::move(block);
}

void Accelerator::copy_into(const c10::DataPtr& target, const void* source, Bytes bytes,
                            Bytes padding) {
  // Not the allocator's copy_data, which waits for the device.
  copy_bytes(static_cast<char*>(target.get()) + padding, id(), source, id(), bytes);
  note_own_use(target, /*writes=*/true);
}

void Accelerator::note_own_use(const c10::DataPtr& buffer, bool writes) {
  if (buffer.get() == nullptr) return;
  const c10::Stream stream = backend_.getStream(id());
  if (!writes) {
    await_own_uses(buffer.get(), writes);
    // If it came from another stream, that one must not reuse it before we have read it.
    if (has_allocated(buffer)) allocator_.recordStream(buffer, stream);
  }
  own_uses_.note(buffer.get(), stream, writes);
}

void Accelerator::await_own_uses(const void* buffer, bool writes) {
  const c10::Stream stream = backend_.getStream(id());
  // A capture cannot wait for work outside it, and so begins on an idle device.
  if (own_uses_.any_beside(stream) && !is_capturing()) own_uses_.await(buffer, stream, writes);
}

// Other streams must hold still too: on CUDA, merely querying an event would end the capture.
bool Accelerator::is_capturing(const c10::Stream& current) {
  if (captured_ && stream_is_capturing(*captured_)) return true;
  captured_ = stream_is_capturing(current) ? std::optional(current) : std::nullopt;
  return captured_.has_value();
}

}  // namespace dtr::device
