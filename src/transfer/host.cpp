// Keeps copies in pinned memory. Only streams wait for its transfers, never the host.
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <mutex>
#include <vector>

#include "device/streams.h"
#include "device/system_memory.h"
#include "engine/link.h"
#include "transfer/destinations.h"
#include "transfer/free_ranges.h"
#include "transfer/side_stream.h"

namespace dtr::transfer {
namespace {

// It lasts as long as the process, as PyTorch would keep its pinned memory in a cache anyway.
class Host final : public Destination {
 public:
  explicit Host(c10::Device device) : device_(device), outward_(device), inward_(device) {
    bytes_per_second_ = measure();
  }

  std::shared_ptr<Copy> begin_store(const Buffer& buffer, Bytes bytes) override {
    auto copy = std::make_shared<HostCopy>(*this, bytes);
    follow(outward_, buffer);
    // The last fetch from these addresses has been awaited only by its own buffer's stream.
    if (serves_several_streams_) outward_.follow(inward_.stream());
    outward_.to_host(copy->data, buffer.data, bytes);
    copy->transferred = outward_.mark();
    return copy;
  }

  Bytes bytes_per_second() override { return bytes_per_second_; }
  Bytes automatic_limit() const override { return automatic_limit_; }
  std::string describe() const override { return "the host's memory"; }

 private:
  static constexpr Bytes kAlignment = 512;

  struct HostCopy final : Copy {
    HostCopy(Host& host, Bytes bytes) : host(host), bytes(bytes), data(host.reserve(bytes)) {}
    HostCopy(const HostCopy&) = delete;
    HostCopy& operator=(const HostCopy&) = delete;
    ~HostCopy() override { host.release(data, bytes); }

    void begin_fetch(const Buffer& buffer) override {
      host.follow(host.inward_, buffer);
      host.inward_.to_device(buffer.data, data, bytes);
      transferred = host.inward_.mark();
    }

    void await(const Buffer& buffer) override {
      const c10::DeviceGuard guard(host.device_);
      if (buffer.stream) transferred.block(*buffer.stream);
    }

    bool is_awaited_by_host() const override { return false; }

    c10::DataPtr view_on_host() override {
      transferred.synchronize();
      using Owner = std::shared_ptr<Copy>;
      return {data, new Owner(shared_from_this()),
              [](void* owner) { delete static_cast<Owner*>(owner); }, c10::kCPU};
    }

    Host& host;
    Bytes bytes;
    char* data;
    c10::Event transferred{host.device_.type()};
  };

  void follow(const SideStream& side, const Buffer& buffer) {
    if (!buffer.stream) return;
    if (!first_stream_) first_stream_ = buffer.stream;
    serves_several_streams_ = serves_several_streams_ || first_stream_ != buffer.stream;
    side.follow(*buffer.stream);
  }

  // PyTorch rounds each pinned block up to a power of two, so copies share a few large ones.
  char* reserve(Bytes bytes) {
    constexpr Bytes kLeastSlab = Bytes{16} << 20;
    constexpr Bytes kLargestSlab = Bytes{1} << 30;
    const std::scoped_lock lock(mutex_);
    const Bytes length = engine::round_up(bytes, kAlignment);
    for (Slab& slab : slabs_) {
      if (const auto offset = slab.free.take(length)) return slab.start() + *offset;
    }
    const Bytes wanted = std::max(length, std::clamp(slab_bytes_ / 4, kLeastSlab, kLargestSlab));
    const auto size = static_cast<Bytes>(std::bit_ceil(static_cast<std::uint64_t>(wanted)));
    // Pinning more than there is would have the system kill a process, where this only fails.
    TORCH_CHECK(size < device::available_system_memory(), "the host has no memory left");
    Slab& slab = slabs_.emplace_back(Slab{allocate_on_host(size, device_), size});
    slab_bytes_ += size;
    if (size > length) slab.free.add(length, size - length);
    return slab.start();
  }

  void release(const char* data, Bytes bytes) {
    if (getpid() != process_) return;
    const std::scoped_lock lock(mutex_);
    for (Slab& slab : slabs_) {
      if (data < slab.start() || data >= slab.start() + slab.bytes) continue;
      slab.free.add(data - slab.start(), engine::round_up(bytes, kAlignment));
    }
  }

  // The only time that the host waits for the device. A card that is too full gets the usual speed.
  Bytes measure() {
    constexpr Bytes kSample = Bytes{16} << 20;
    try {
      const HostCopy copy(*this, kSample);
      const c10::StreamGuard guard(outward_.stream());
      const c10::DataPtr buffer = c10::GetAllocator(device_.type())->allocate(kSample);
      outward_.to_host(copy.data, buffer.get(), kSample);  // The first one sets things up.
      const c10::Event start = device::mark_time(outward_.stream());
      outward_.to_host(copy.data, buffer.get(), kSample);
      outward_.to_device(buffer.get(), copy.data, kSample);
      const c10::Event stop = device::mark_time(outward_.stream());
      stop.synchronize();
      return static_cast<Bytes>(2e3 * kSample / std::max(start.elapsedTime(stop), 1e-3));
    } catch (const c10::Error&) {
      return engine::kUsualHostBytesPerSecond;
    }
  }

  struct Slab {
    char* start() const { return static_cast<char*>(memory.get()); }

    c10::DataPtr memory;
    Bytes bytes;
    FreeRanges free;
  };

  c10::Device device_;
  SideStream outward_;
  SideStream inward_;
  std::optional<c10::Stream> first_stream_;
  bool serves_several_streams_ = false;
  Bytes bytes_per_second_ = 0;
  Bytes automatic_limit_ = device::available_system_memory() / 4 * 3;
  pid_t process_ = getpid();

  std::mutex mutex_;  // Views are dropped without the runtime's lock.
  std::vector<Slab> slabs_;
  Bytes slab_bytes_ = 0;
};

}  // namespace

std::shared_ptr<Destination> make_host(c10::Device accelerator) {
  return std::make_shared<Host>(accelerator);
}

}  // namespace dtr::transfer
