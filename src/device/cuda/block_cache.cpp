// The BlockCache of CUDA. Only this folder needs CUDA's headers.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <bit>

#include "device/accelerator.h"
#include "device/cuda/block_follower.h"
#include "device/virtual_hook.h"

namespace dtr::device {
namespace {

using c10::CachingAllocator::AcceleratorAllocatorConfig;
using c10::cuda::CUDACachingAllocator::CUDAAllocator;

// The allocator asks its callbacks for memory when the cache has no block, before it has changed
// anything. Throwing from ours turns an allocation into a look at the cache.
thread_local bool wants_cached_block = false;
struct CacheMiss : std::exception {};

class MissReporter final : public c10::FreeMemoryCallback {
  bool Execute() override {
    if (wants_cached_block) throw CacheMiss();
    return false;
  }
};

// Thrust takes its scratch memory this way.
VirtualHook<CUDAAllocator, void*, std::size_t> raw_alloc_hook;

void* allocate_raw(CUDAAllocator* allocator, std::size_t size) {
  thread_local bool nested = false;  // In case allocate is written in terms of raw_alloc.
  if (nested) return raw_alloc_hook.call_original(allocator, size);
  nested = true;
  const auto leave = c10::make_scope_exit([] { nested = false; });
  return allocator->allocate(size).release_context();
}

// Other libraries share the cache this way, by torch.cuda.caching_allocator_alloc.
VirtualHook<CUDAAllocator, void*, std::size_t, cudaStream_t> stream_alloc_hook;

void* allocate_for_stream(CUDAAllocator* allocator, std::size_t size, cudaStream_t stream) {
  const c10::Device id(c10::kCUDA, c10::cuda::current_device());
  if (Accelerator::supplier_of(id) == nullptr)
    return stream_alloc_hook.call_original(allocator, size, stream);
  Accelerator& device = *Accelerator::find(id);
  const auto bytes = static_cast<Bytes>(size);
  Device::Claim claim(device, bytes, device.cache().block_bytes(bytes));
  void* block = stream_alloc_hook.call_original(allocator, size, stream);
  claim.commit();
  return block;
}

// For the methods that bring a CUDA graph's blocks back. They can make no claim, so the blocks are
// counted at once; see Note [Counting less often].
template <typename Result, typename... Arguments>
void count_after(CUDAAllocator& allocator, Result (CUDAAllocator::*method)(Arguments...)) {
  static VirtualHook<CUDAAllocator, Result, Arguments...> hook;
  hook.install(allocator, method, [](CUDAAllocator* self, Arguments... arguments) {
    Result result = hook.call_original(self, std::move(arguments)...);
    for (c10::DeviceIndex index = 0; index < c10::cuda::device_count(); ++index) {
      if (Accelerator* device = Accelerator::find({c10::kCUDA, index})) device->bytes_in_use();
    }
    return result;
  });
}

template <typename Allocator>
void count_restored_blocks(Allocator& allocator) {
  count_after(allocator, &Allocator::setCheckpointPoolState);
  if constexpr (requires { &Allocator::allocateWithAddress; })
    count_after(allocator, &Allocator::allocateWithAddress);
}

// cuDNN asks this before it tries out algorithms, to leave out those whose workspace cannot be had.
VirtualHook<CUDAAllocator, void, c10::DeviceIndex, std::size_t*> cache_info_hook;

void find_largest_block(CUDAAllocator* allocator, c10::DeviceIndex device, std::size_t* largest) {
  cache_info_hook.call_original(allocator, device, largest);
  if (Supplier* supplier = Accelerator::supplier_of({c10::kCUDA, device})) {
    *largest = supplier->room_for_workspace(static_cast<Bytes>(*largest));
  }
}

class CudaCache final : public BlockCache {
 public:
  explicit CudaCache(c10::Device device) : device_(device) {
    read_settings();
    if (!c10::FreeCudaMemoryCallbacksRegistry()->Has(kCallback)) {
      c10::FreeCudaMemoryCallbacksRegistry()->Register(
          kCallback, [] { return std::make_unique<MissReporter>(); });
    }
    raw_alloc_hook.install(allocator_, &CUDAAllocator::raw_alloc, &allocate_raw);
    stream_alloc_hook.install(allocator_, &CUDAAllocator::raw_alloc_with_stream,
                              &allocate_for_stream);
    count_restored_blocks(allocator_);
    cache_info_hook.install(allocator_, &CUDAAllocator::cacheInfo, &find_largest_block);
  }

  void read_settings() override {
    TORCH_CHECK_VALUE(allocator_.isEnabled(), "torch_dtr cannot hold a limit on ", device_,
                      " while PyTorch's caching allocator is switched off; call "
                      "torch.cuda.memory.caching_allocator_enable(True)");
    const auto& divisions = AcceleratorAllocatorConfig::roundup_power2_divisions();
    rounds_plainly_ = splits_all_segments() &&
                      std::ranges::all_of(divisions, [](std::size_t count) { return count <= 1; });
  }

  double allowed_share() override { return allocator_.getMemoryFraction(device_.index()); }

  Bytes rounded(Bytes request) const override {
    if (rounds_plainly_) return BlockCache::rounded(request);
    const auto size = static_cast<std::size_t>(request);
    const std::size_t divisions = AcceleratorAllocatorConfig::roundup_power2_divisions(size);
    const auto step = static_cast<Bytes>(divisions > 1 ? std::bit_floor(size) / divisions : 0);
    return BlockCache::rounded(step > 0 ? round_up(request, step) : request);
  }

  Bytes block_bytes(Bytes request) const override {
    if (rounds_plainly_) return BlockCache::block_bytes(request);
    // Above max_split_size_mb, a block is handed out whole.
    const bool whole =
        std::cmp_greater_equal(request, AcceleratorAllocatorConfig::max_split_size());
    const std::size_t excess =
        whole ? AcceleratorAllocatorConfig::max_non_split_rounding_size() : 0;
    return BlockCache::block_bytes(request) + static_cast<Bytes>(excess);
  }

  // cudaMallocAsync leaves its blocks to the driver, which can also move their pages.
  bool shows_blocks() const override { return is_native_; }
  bool records_history() override { return is_native_ && allocator_.isHistoryEnabled(); }

  bool take_may_have_changed() override { return follower_.take_may_have_changed(); }

  c10::DataPtr take_cached(c10::function_ref<c10::DataPtr()> allocate) override {
    const auto leave = c10::make_scope_exit(
        [outer = std::exchange(wants_cached_block, true)] { wants_cached_block = outer; });
    try {
      return allocate();
    } catch (const CacheMiss&) {
      return {};
    }
  }

  Bytes segment_bytes(Bytes request) const override {
    using namespace c10::CachingAllocator;
    const auto large_segment = static_cast<Bytes>(AcceleratorAllocatorConfig::large_segment_size());
    request = rounded(request);
    if (request <= kLargestSmallBlock) return kSmallBuffer;
    const bool by_pages = AcceleratorAllocatorConfig::use_expandable_segments() ||
                          std::cmp_less(request, kMinLargeAlloc);
    return round_up(request, by_pages ? large_segment : Bytes{kRoundLarge});
  }

  const BlockMap& blocks_for(Bytes request) override {
    return follower_.map_of(
        {c10::cuda::getCurrentCUDAStream(device_.index()).stream(), request > kLargestSmallBlock});
  }

  bool splits_all_segments() const override {
    return AcceleratorAllocatorConfig::max_split_size() == std::numeric_limits<std::size_t>::max();
  }

 private:
  static constexpr const char* kCallback = "torch_dtr";

  c10::Device device_;
  CUDAAllocator& allocator_ = *c10::cuda::CUDACachingAllocator::get();
  std::atomic<bool> rounds_plainly_ = false;  // Reading the settings would slow each allocation.
  bool is_native_ = allocator_.name() == "native";
  BlockFollower follower_{device_.index(), *this};
};

[[maybe_unused]] const bool kCudaRegistered = [] {
  register_block_cache(c10::kCUDA, [](c10::Device device) -> std::unique_ptr<BlockCache> {
    return std::make_unique<CudaCache>(device);
  });
  return true;
}();

}  // namespace
}  // namespace dtr::device
