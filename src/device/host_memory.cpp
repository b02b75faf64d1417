#include "device/host_memory.h"

#include <c10/core/CPUAllocator.h>

#include <cstdlib>
#include <thread>

namespace dtr::device {
namespace {

// A smaller tensor is mostly the objects around it, which are on the C library's heap anyway.
constexpr Bytes kLeastPooledBytes = 1024;
// No machine has that much memory, and sums of such sizes would overflow.
constexpr Bytes kMostPooledBytes = Bytes{1} << 50;
// Beyond its peak the pool may keep this part of it warm, which saves most page faults.
constexpr Bytes kSlackParts = 20;
constexpr Bytes kLeastSlack = Bytes{256} * 1024;
// Budgets that are opened for each step find their pages still warm.
constexpr std::chrono::seconds kWarmAfterBudget(2);

bool should_use_pool(c10::Allocator& base) {
#ifdef __SANITIZE_ADDRESS__
  static_cast<void>(base);
  return false;  // It would hide uses after free.
#else
  // Whoever has chosen an allocator, or told glibc how to keep memory, keeps that choice.
  const auto is_set = [](const char* name) {
    return std::getenv(name) != nullptr;
  };  // NOLINT(concurrency-mt-unsafe)
  return &base == c10::GetDefaultCPUAllocator() && !is_set("MALLOC_MMAP_MAX_") &&
         !is_set("MALLOC_MMAP_THRESHOLD_") && !is_set("THP_MEM_ALLOC_ENABLE");
#endif
}

}  // namespace

HostMemory::HostMemory(c10::Allocator& base) : base_(base), uses_pool_(should_use_pool(base)) {}

void HostMemory::set_budget_open(bool open) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(budget_open_, open) && !open) closed_at_ = std::chrono::steady_clock::now();
  cool_down_soon();
}

void* HostMemory::allocate(Bytes bytes, Bytes room) {
  if (uses_pool_ && bytes >= kLeastPooledBytes && bytes <= kMostPooledBytes) {
    if (void* block = take_from_pool(bytes, room)) {
      c10::profiledCPUMemoryReporter().New(block, bytes);
      return block;
    }
  }
  void* block = base_.raw_allocate(bytes);
  remember(block, bytes);
  return block;
}

void* HostMemory::take_from_pool(Bytes bytes, Bytes room) {
  const std::scoped_lock lock(mutex_);
  void* block = budget_open_ ? pool_.take(bytes) : pool_.take_warm(bytes);
  if (block == nullptr) {
    pool_.cool_down_to(pool_.warm_bytes() - bytes);  // The C library takes their place.
    return nullptr;
  }
  blocks_[block] = {bytes, true};
  const Bytes used = pool_.used_bytes();
  pool_peak_ = std::max(pool_peak_, used);
  const Bytes may_grow = std::clamp<Bytes>(room, 0, pool_peak_ - used);
  // With room to spare, so that small blocks do not each cost a call of the system.
  const Bytes slack = (used + may_grow) / kSlackParts + kLeastSlack;
  if (pool_.warm_bytes() > may_grow + slack) pool_.cool_down_to(may_grow + slack - kLeastSlack / 2);
  return block;
}

void HostMemory::cool_down_soon() {
  if (budget_open_ || pool_.warm_bytes() <= kLeastSlack || has_cooler_) return;
  try {
    std::thread(&HostMemory::cool_down_once_idle, this).detach();
    has_cooler_ = true;
  } catch (const std::system_error&) {
    pool_.cool_down_to(0);
  }
}

// On a thread of its own, as a program that has stopped training may never call us again.
void HostMemory::cool_down_once_idle() {
  for (;;) {
    std::this_thread::sleep_for(kWarmAfterBudget);
    const std::scoped_lock lock(mutex_);
    if (!budget_open_ && std::chrono::steady_clock::now() - closed_at_ < kWarmAfterBudget) continue;
    has_cooler_ = false;
    if (budget_open_) return;
    pool_.cool_down_to(0);
    pool_peak_ = 0;
    return;
  }
}

Bytes HostMemory::free(void* block) {
  Block freed{0, false};
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = blocks_.find(block); found != blocks_.end()) {
      freed = found->second;
      blocks_.erase(found);
    }
  }
  if (!freed.pooled) {
    base_.raw_deallocate(block);
    return freed.bytes;
  }
  c10::profiledCPUMemoryReporter().Delete(block);
  const std::scoped_lock lock(mutex_);
  pool_.give_back(block, freed.bytes);
  cool_down_soon();
  return freed.bytes;
}

void HostMemory::remember(void* block, Bytes bytes) {
  const std::scoped_lock lock(mutex_);
  blocks_[block] = {bytes, false};
}

bool HostMemory::knows(void* block) {
  const std::scoped_lock lock(mutex_);
  return blocks_.count(block) != 0;
}

}  // namespace dtr::device
