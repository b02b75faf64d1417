// Devices, streams, events and capture.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <utility>

#include "device.h"

namespace simulated {
namespace {

// The device runs this many kernels behind the host.
constexpr std::int64_t kLag = 16;

struct Progress {
  Clock clock{};
  std::int64_t nanos = 0;
};

struct Event {
  Progress progress;
  std::size_t stream = 0;
  std::int64_t due = 0;  // The count of launches at which it completes by itself.
};

std::array<Progress, std::tuple_size_v<Clock>> streams;
Clock seen_by_host;
std::int64_t launches = 0;
thread_local c10::DeviceIndex device_of_thread = 0;
thread_local std::array<c10::StreamId, kDevices> streams_of_thread{};

void merge(Clock& into, const Clock& from) {
  for (std::size_t i = 0; i < into.size(); ++i) into[i] = std::max(into[i], from[i]);
}

c10::Stream make_stream(c10::DeviceIndex device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, {kType, device < 0 ? device_of_thread : device}, id);
}

void wait_for(const Clock& clock) {
  const Locked machine;
  if (machine->capturing) machine->fault("the host waited for the device during capture");
  ++machine->numbers["synchronizations"];
  merge(seen_by_host, clock);
}

// torch 2.11 has no isStreamCapturing to override.
class Capture : public c10::impl::DeviceGuardImplInterface {
 public:
  // NOLINTNEXTLINE(modernize-use-override,clang-diagnostic-inconsistent-missing-override)
  virtual bool isStreamCapturing(const c10::Stream& stream) const {
    return Locked()->capturing == stream;
  }
};

class Backend final : public Capture {
 public:
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {kType, device_of_thread}; }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) device_of_thread = device.index();
  }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < kDevices, "there is no device ", device);
    uncheckedSetDevice(device);
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override {
    return current_stream(device.index());
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return make_stream(device.index(), 0);
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return make_stream(device.index(),
                       1 + Locked()->numbers["streams"]++ % (kStreamsPerDevice - 1));
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return make_stream(stream.device_index(),
                       std::exchange(streams_of_thread[stream.device_index()], stream.id()));
  }
  void synchronizeStream(const c10::Stream& stream) const override { wait_on_host(stream); }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    for (int id = 0; id < kStreamsPerDevice; ++id) wait_on_host(make_stream(device, id));
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    record_stream(data, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    const Locked machine;
    ++machine->numbers["events"];
    if (*event == nullptr) *event = new Event;
    as_event(*event) = {streams[index_of(stream)], index_of(stream), launches + kLag};
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    const Locked machine;
    if (event != nullptr) merge(streams[index_of(stream)].clock, as_event(event).progress.clock);
  }
  bool queryEvent(void* handle) const override {
    const Locked machine;
    if (machine->capturing) machine->fault("an event was queried during capture");
    if (handle == nullptr) return true;
    const Event& event = as_event(handle);
    return launches >= event.due ||
           seen_by_host[event.stream] >= event.progress.clock[event.stream];
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) wait_for(as_event(event).progress.clock);
  }
  double elapsedTime(void* start, void* stop, c10::DeviceIndex /*device*/) const override {
    TORCH_CHECK(queryEvent(start) && queryEvent(stop), "the events have not completed");
    return static_cast<double>(as_event(stop).progress.nanos - as_event(start).progress.nanos) /
           1e6;
  }

 private:
  static Event& as_event(void* handle) { return *static_cast<Event*>(handle); }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Backend);

}  // namespace

Machine& Locked::machine() {
  static auto* const machine = new Machine;  // Tensors die after static destructors have run.
  return *machine;
}

c10::DeviceIndex current_device() { return device_of_thread; }

c10::Stream current_stream(c10::DeviceIndex device) {
  return make_stream(device, streams_of_thread[device < 0 ? device_of_thread : device]);
}

std::size_t index_of(c10::Stream stream) {
  return static_cast<std::size_t>(stream.device_index()) * kStreamsPerDevice + stream.id();
}

const Clock& clock_of(c10::Stream stream) {
  Clock& clock = streams[index_of(stream)].clock;
  merge(clock, seen_by_host);
  return clock;
}

bool is_capturing() { return Locked()->capturing == current_stream(device_of_thread); }

void launch(c10::Stream stream, std::int64_t nanos) {
  const Locked machine;
  ++launches;
  ++machine->numbers["kernels"];
  ++streams[index_of(stream)].clock[index_of(stream)];
  streams[index_of(stream)].nanos += nanos;
}

void order(c10::Stream first, c10::Stream then) {
  const Locked machine;
  merge(streams[index_of(then)].clock, clock_of(first));
}

void wait_on_host(c10::Stream stream) {
  const Locked machine;
  wait_for(clock_of(stream));
}

SIMULATED_API void simulated_set_capturing(bool on) {
  Locked()->capturing = on ? std::optional(current_stream(device_of_thread)) : std::nullopt;
}

SIMULATED_API std::int64_t simulated_get(const char* name) { return Locked()->numbers[name]; }

SIMULATED_API void simulated_set(const char* name, std::int64_t value) {
  Locked()->numbers[name] = value;
}

SIMULATED_API const char* simulated_take_faults() {
  static std::string taken;
  taken = std::exchange(Locked()->faults, {});
  return taken.c_str();
}

}  // namespace simulated
