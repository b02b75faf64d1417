#include "device/streams.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <c10/core/DeviceGuard.h>
#include <algorithm>

namespace dtr::device {
namespace {

// The driver's own query, found at run time so that the build needs no toolkit.
[[maybe_unused]] bool cuda_stream_is_capturing(void* handle) {
  using Query = int (*)(void* stream, int* status);
  static const auto query = [] {
    void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return driver == nullptr ? nullptr
                             : reinterpret_cast<Query>(dlsym(driver, "cuStreamIsCapturing"));
  }();
  int status = 0;
  return query != nullptr && query(handle, &status) == 0 && status != 0;
}

template <typename Stream>
bool is_capturing(const Stream& stream) {
  if constexpr (requires { stream.is_capturing(); }) {
    return stream.is_capturing();
  } else {  // torch 2.11
    return stream.device_type() == c10::kCUDA && cuda_stream_is_capturing(stream.native_handle());
  }
}

template <typename Flag>
constexpr Flag timing_flag() {
  if constexpr (requires { Flag::TIMING; }) {
    return Flag::TIMING;
  } else {
    return Flag::BACKEND_DEFAULT;  // Its older name.
  }
}

}  // namespace

bool stream_is_capturing(const c10::Stream& stream) {
  // CUDA's default stream cannot be captured, which spares most programs a call to the driver.
  return !(stream.device_type() == c10::kCUDA && stream.id() == 0) && is_capturing(stream);
}

void order(const c10::Stream& first, const c10::Stream& then) {
  c10::Event event(first.device_type());
  event.record(first);
  event.block(then);
}

c10::Event mark_time(const c10::Stream& stream) {
  // Or torch 2.11 switches to our device and back, which makes a context on the one it left.
  const c10::DeviceGuard guard(stream.device());
  c10::Event event(stream.device_type(), timing_flag<c10::EventFlag>());
  event.record(stream);
  return event;
}

void OwnUses::note(const void* buffer, const c10::Stream& stream, bool writes) {
  // A caching allocator reuses its addresses, so this is seldom reached.
  constexpr std::size_t kMaxBuffers = 1 << 16;
  auto lane = std::ranges::find(lanes_, stream, &Lane::stream);
  if (lane == lanes_.end()) lane = lanes_.insert(lane, Lane{stream});
  if (lane->written.size() >= kMaxBuffers) lane->written.clear();
  lane->written[buffer] |= writes;
  lane->caught_up.clear();
}

void OwnUses::await(const void* buffer, const c10::Stream& stream, bool writes) {
  for (Lane& lane : lanes_) {
    if (lane.stream == stream || std::ranges::count(lane.caught_up, stream) > 0) continue;
    const auto found = lane.written.find(buffer);
    if (found == lane.written.end() || !(writes || found->second)) continue;
    order(lane.stream, stream);
    lane.caught_up.push_back(stream);
  }
}

bool OwnUses::has_written(const void* buffer) const {
  return std::ranges::any_of(lanes_, [&](const Lane& lane) {
    const auto found = lane.written.find(buffer);
    return found != lane.written.end() && found->second;
  });
}

StreamDetour::StreamDetour(std::optional<c10::Stream> stream) : stream_(stream) {
  if (!stream) return;
  const c10::Stream current =
      c10::impl::VirtualGuardImpl(stream->device_type()).getStream(stream->device());
  if (current != *stream) {
    left_ = current;
    order(current, *stream);
  }
  guard_.reset_stream(*stream);
}

void StreamDetour::rejoin() {
  if (stream_ && left_) order(*stream_, *left_);
}

}  // namespace dtr::device
