// Any device with a caching allocator, through PyTorch's device-generic interfaces alone. The same
// code serves CUDA and the simulated device of the tests. Nothing here waits for the device.
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>
#include <deque>

#include "device/device.h"
#include "device/raw_tensor.h"
#include "device/storage_set.h"
#include "device/streams.h"

namespace dtr::device {
namespace {

using c10::CachingAllocator::Stat;
constexpr auto kAllPools = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);

template <typename Flag>
constexpr Flag timing_flag() {
  if constexpr (requires { Flag::TIMING; }) {
    return Flag::TIMING;
  } else {
    return Flag::BACKEND_DEFAULT;  // Its older name.
  }
}

c10::DeviceAllocator& find_allocator(c10::Device id) {
  at::globalContext().lazyInitDevice(id.type());
  auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(id.type()));
  // A pluggable allocator leaves PyTorch's own in its place here, but never starts it.
  TORCH_CHECK_VALUE(allocator != nullptr && allocator->initialized(),
                    "torch_dtr cannot hold a limit on ", id,
                    ", whose allocator keeps no statistics; use PyTorch's caching allocator");
  return *allocator;
}

class Accelerator final : public Device {
 public:
  explicit Accelerator(c10::Device id)
      : Device(id), allocator_(find_allocator(id)), backend_(id.type()), last_(allocated()) {}

  bool announces_allocations() const override { return false; }

  Bytes bytes_in_use() override { return allocated().current; }

  Bytes capacity() override {
    // Freed blocks do not always merge, and libraries allocate beside PyTorch.
    constexpr double kUsableShare = 0.9;
    const auto unreserved = static_cast<Bytes>(allocator_.getMemoryInfo(id().index()).first);
    const auto statistics = allocator_.getDeviceStats(id().index());
    const Bytes in_use = statistics.allocated_bytes[kAllPools].current;
    const Bytes room = unreserved + statistics.reserved_bytes[kAllPools].current - in_use;
    return in_use + static_cast<Bytes>(kUsableShare * static_cast<double>(room));
  }

  // The allocator's peak is the user's to reset, so it tells ours only when it moves. Otherwise the
  // sum of a kernel's allocations bounds it from above.
  Bytes read(Interval interval, std::vector<Bytes>& highs) override {
    const auto statistics = allocator_.getDeviceStats(id().index());
    const Stat& now = statistics.allocated_bytes[kAllPools];
    failures_.store(statistics.num_ooms, std::memory_order_relaxed);
    Bytes high = now.current;
    if (now.peak > last_.peak) {
      high = now.peak;
    } else if (interval == Interval::kOneKernel) {
      high = std::clamp(last_.current + now.allocated - last_.allocated, now.current, now.peak);
    }
    highs.clear();
    if (high > last_.current) highs.push_back(high - last_.current);
    peak_ = std::max(peak_, high);
    last_ = now;
    return now.current;
  }

  void discount(Bytes bytes) override { last_.current -= bytes; }

  // Sizes are rounded up to 512 bytes, and a block of over 1 MiB is not split to save 1 MiB or
  // less.
  Bytes rounding(Bytes bytes) const override {
    constexpr Bytes kOfSmallBlocks = 4096;
    constexpr Bytes kOfLargeBlock = Bytes{1} << 20;
    constexpr Bytes kLargeBlocksPerKernel = 3;
    if (bytes <= 0) return 0;
    return kOfSmallBlocks + kOfLargeBlock * std::min(bytes / kOfLargeBlock, kLargeBlocksPerKernel);
  }

  std::int64_t failed_allocations() const override { return failures_; }

  Bytes take_peak() override {
    const Stat now = allocated();
    if (now.peak > last_.peak) peak_ = std::max(peak_, now.peak);
    last_.peak = now.peak;
    return std::max(std::exchange(peak_, now.current), now.current);
  }

  c10::DataPtr copy(const void* source, Bytes bytes, Bytes padding) override {
    const c10::DeviceGuard guard(id());
    c10::DataPtr buffer = allocator_.allocate(padding + bytes);
    // Not the allocator's copy_data, which waits for the device.
    copy_bytes(static_cast<char*>(buffer.get()) + padding, source, bytes, id());
    note_own_use(buffer, /*writes=*/true);
    return buffer;
  }

  std::optional<c10::Stream> current_stream() override { return backend_.getStream(id()); }

  void note_own_use(const c10::DataPtr& buffer, bool writes) override {
    if (buffer.get() == nullptr) return;
    const c10::Stream stream = backend_.getStream(id());
    if (!writes) {
      await_own_uses(buffer.get(), writes);
      // If it came from another stream, that one must not reuse it before we have read it.
      if (buffer.get_deleter() == allocator_.raw_deleter()) allocator_.recordStream(buffer, stream);
    }
    own_uses_.note(buffer.get(), stream, writes);
  }

  void await_own_uses(const void* buffer, bool writes) override {
    const c10::Stream stream = backend_.getStream(id());
    // A capture cannot wait for work outside it, and so begins on an idle device.
    if (own_uses_.any_beside(stream) && !is_capturing()) own_uses_.await(buffer, stream, writes);
  }

  // Other streams must hold still too: on CUDA, merely querying an event would end the capture.
  bool is_capturing() override {
    if (captured_ && stream_is_capturing(*captured_)) return true;
    const c10::Stream stream = backend_.getStream(id());
    captured_ = stream_is_capturing(stream) ? std::optional(stream) : std::nullopt;
    return captured_.has_value();
  }

  void note_graph_write(c10::StorageImpl& storage) override { graph_writes_.insert(storage); }

  bool is_written_by_graph(const c10::StorageImpl& storage) const override {
    return graph_writes_.contains(&storage);
  }

  Timer start_timer(const CallStatistics::Entry& known) override {
    return known.is_timed() ? Timer{} : Timer{.event = mark()};
  }

  std::optional<Nanos> stop_timer(Timer& timer, std::uint64_t signature,
                                  CallStatistics& statistics) override {
    if (!timer.event && pending_.empty()) return std::nullopt;
    const c10::DeviceGuard guard(id());  // See mark.
    if (timer.event && pending_.size() < kMaxPending) {
      pending_.push_back({std::move(*timer.event), mark(), signature});
    }
    for (; !pending_.empty() && pending_.front().stop.query(); pending_.pop_front()) {
      const Pending& done = pending_.front();
      constexpr double kNanosPerMilli = 1e6;
      statistics.add_timing(done.signature,
                            static_cast<Nanos>(done.start.elapsedTime(done.stop) * kNanosPerMilli));
    }
    return std::nullopt;
  }

 private:
  struct Pending {
    c10::Event start;
    c10::Event stop;
    std::uint64_t signature;
  };
  static constexpr std::size_t kMaxPending = 4096;

  Stat allocated() { return allocator_.getDeviceStats(id().index()).allocated_bytes[kAllPools]; }

  c10::Event mark() {
    // Or torch 2.11 switches to our device and back, which makes a context on the one it left.
    const c10::DeviceGuard guard(id());
    c10::Event event(id().type(), timing_flag<c10::EventFlag>());
    event.record(backend_.getStream(id()));
    return event;
  }

  c10::DeviceAllocator& allocator_;
  c10::impl::VirtualGuardImpl backend_;
  Stat last_;
  Bytes peak_ = 0;
  std::atomic<std::int64_t> failures_ = 0;
  std::deque<Pending> pending_;
  OwnUses own_uses_;
  std::optional<c10::Stream> captured_;
  StorageSet graph_writes_;
};

}  // namespace

Device& make_accelerator(c10::Device id) { return *new Accelerator(id); }

}  // namespace dtr::device
