// An allocator that counts and rounds as CUDA's does, over one range of addresses for each device.
// Blocks never move, so the range fragments. With the setting "shows blocks" it poses as a cache
// that holds the whole range as one segment.
#include <c10/core/CachingDeviceAllocator.h>
#include <sys/mman.h>

#include <cstring>

#include "device.h"
#include "device/block_cache.h"

namespace simulated {
namespace {

constexpr std::size_t kRange = std::size_t{1} << 30;
constexpr std::size_t kGranule = 512;
// A larger request gets a whole gap if no more than this would be left of it.
constexpr std::size_t kLargestSmallBlock = std::size_t{1} << 20;
constexpr int kPoison = 0xff;  // NaN in every floating-point type.

struct Block {
  std::size_t size;
  c10::Stream stream;
  Clock used{};
  Clock written{};
  std::array<bool, std::tuple_size_v<Clock>> recorded{};
  bool before_capture = !is_capturing();
  bool in_graph = false;
};

struct Memory {
  char* start = static_cast<char*>(mmap(nullptr, kRange, PROT_READ | PROT_WRITE,
                                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  std::map<char*, Block> blocks;
  c10::CachingAllocator::Stat bytes;
  std::int64_t failures = 0;
};

Memory& memory(c10::DeviceIndex device) {
  static auto* const all = new std::array<Memory, kDevices>;
  return all->at(device);
}

std::size_t capacity() {
  const std::int64_t set = Locked()->numbers["capacity"];
  return set > 0 ? set : kRange;
}

bool shows_blocks() { return Locked()->numbers["shows blocks"] != 0; }

Block* find_block(const void* address) {
  for (c10::DeviceIndex device = 0; device < kDevices; ++device) {
    auto& blocks = memory(device).blocks;
    auto after = blocks.upper_bound(static_cast<char*>(const_cast<void*>(address)));
    if (after == blocks.begin()) continue;
    if (const auto block = std::prev(after); address < block->first + block->second.size) {
      return &block->second;
    }
  }
  return nullptr;
}

// The smallest gap that is large enough; its size is 0 if there is none.
std::pair<char*, std::size_t> find_gap(const Memory& memory, std::size_t size) {
  std::pair<char*, std::size_t> best;
  if (memory.bytes.current + size > capacity()) return best;
  char* from = memory.start;
  char* const end = memory.start + capacity();
  const auto consider = [&](char* to) {
    const auto gap = static_cast<std::size_t>(std::max(from, std::min(to, end)) - from);
    if (gap >= size && (best.second == 0 || gap < best.second)) best = {from, gap};
  };
  for (const auto& [address, block] : memory.blocks) {
    consider(address);
    from = address + block.size;
  }
  consider(end);
  return best;
}

void release(void* address) {
  const Locked machine;
  const Block& block = *find_block(address);
  // The block's own stream may reuse it at once.
  const Clock& finished = clock_of(block.stream);
  for (std::size_t i = 0; i < finished.size(); ++i) {
    if (block.used[i] > finished[i] && !block.recorded[i]) {
      machine->fault("memory was freed while another stream might still use it");
    }
  }
  if (block.in_graph && block.before_capture) ++machine->numbers["graph inputs freed"];
  std::memset(address, kPoison, block.size);
  Memory& owner = memory(block.stream.device_index());
  owner.bytes.decrease(block.size);
  owner.blocks.erase(static_cast<char*>(address));
}

class Allocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    const c10::Device device(kType, current_device());
    if (bytes == 0) return {nullptr, nullptr, &release, device};
    const Locked machine;
    machine->numbers["initialized"] = 1;
    Memory& owner = memory(device.index());
    std::size_t size = (bytes + kGranule - 1) / kGranule * kGranule;
    const auto [address, gap] = find_gap(owner, size);
    if (gap == 0) ++owner.failures;
    TORCH_CHECK_WITH(OutOfMemoryError, gap > 0, device, " is out of memory: no gap has ", size,
                     " bytes, with ", owner.bytes.current, " of ", capacity(), " in use");
    if (size > kLargestSmallBlock && gap - size <= kLargestSmallBlock) size = gap;
    owner.blocks.emplace(address, Block{size, current_stream(device.index())});
    owner.bytes.increase(size);
    return {address, address, &release, device};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* target, const void* source, std::size_t bytes) const override {
    wait_on_host(current_stream(current_device()));
    std::memcpy(target, source, bytes);
  }

  bool initialized() override { return Locked()->numbers["initialized"] != 0; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    record_stream(data, stream);
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const Locked machine;
    ++machine->numbers["allocator queries"];
    c10::CachingDeviceAllocator::DeviceStats statistics;
    statistics.allocated_bytes[0] = statistics.reserved_bytes[0] = memory(device).bytes;
    if (shows_blocks())
      statistics.reserved_bytes[0].current = static_cast<std::int64_t>(capacity());
    statistics.num_ooms = memory(device).failures;
    return statistics;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    const Locked machine;
    memory(device).bytes.reset_accumulated();
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    const Locked machine;
    memory(device).bytes.reset_peak();
  }

  std::pair<std::size_t, std::size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const Locked machine;
    return {shows_blocks() ? 0 : capacity() - memory(device).bytes.current, capacity()};
  }
};

const c10::AllocatorRegisterer<kType> kAllocatorRegistered(&allocator());

class Cache final : public dtr::device::BlockCache {
 public:
  bool shows_blocks() const override { return simulated::shows_blocks(); }

  c10::DataPtr take_cached(c10::function_ref<c10::DataPtr()> allocate) override {
    const Locked machine;
    try {
      return allocate();
    } catch (const c10::OutOfMemoryError&) {
      --memory(current_device()).failures;
      return {};
    }
  }

  const dtr::device::BlockMap& blocks_for(std::int64_t /*request*/) override {
    const Locked machine;
    const Memory& owner = memory(current_device());
    std::vector<dtr::device::Block> blocks;
    char* from = owner.start;
    const auto add_up_to = [&](char* to, bool is_free) {
      if (to <= from) return;
      blocks.push_back({{reinterpret_cast<dtr::device::Address>(from), to - from}, is_free});
      from = to;
    };
    for (const auto& [address, block] : owner.blocks) {
      add_up_to(address, true);
      add_up_to(address + block.size, false);
    }
    add_up_to(owner.start + capacity(), true);
    map_ = {};
    map_.add_segment(blocks, /*expandable=*/false);
    return map_;
  }

 private:
  dtr::device::BlockMap map_;
};

[[maybe_unused]] const bool kCacheRegistered = [] {
  dtr::device::register_block_cache(kType, [](c10::Device) {
    return std::unique_ptr<dtr::device::BlockCache>(std::make_unique<Cache>());
  });
  return true;
}();

}  // namespace

c10::Allocator& allocator() {
  static auto* const instance = new Allocator;
  return *instance;
}

void touch(const void* address, c10::Stream stream, bool writes, const std::string& kernel) {
  const Locked machine;
  Block* block = find_block(address);
  if (block == nullptr) machine->fault(kernel + " was given memory that is not allocated");
  TORCH_CHECK(block != nullptr, "illegal memory access in ", kernel);
  const Clock& finished = clock_of(stream);
  const Clock& required = writes ? block->used : block->written;
  for (std::size_t i = 0; i < finished.size(); ++i) {
    if (required[i] > finished[i]) machine->fault(kernel + " races with another stream");
  }
  const std::size_t own = index_of(stream);
  block->used[own] = finished[own];
  if (writes) block->written[own] = finished[own];
  block->in_graph = block->in_graph || machine->capturing == stream;
}

void record_stream(const c10::DataPtr& data, c10::Stream stream) {
  const Locked machine;
  // CUDA too ignores a null pointer, and memory that it does not own.
  if (data.get() == nullptr || data.get_deleter() != &release) return;
  find_block(data.get())->recorded[index_of(stream)] = true;
}

}  // namespace simulated
