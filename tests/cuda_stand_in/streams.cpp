// Streams and events: when work would finish, and what the host would wait for.
#include "streams.h"

#include <algorithm>
#include <array>

using namespace stand_in;

namespace {

constexpr double kHostNanosPerLaunch = 2500;
constexpr double kDeviceNanosPerLaunch = 1500;

// When each of the latest launches ends. A host that is this far ahead of the device is held up.
std::array<double, 1024> launch_queue;

struct Event {
  unsigned flags = cudaEventDefault;
  bool recorded = false;
  double completes_at = 0;
  Capture* capture = nullptr;
};

Event& event_at(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

void wait_on_host(double until) {
  ++counts().synchronizations;
  skip_to(until);
}

cudaError_t readiness(double time) { return time <= now_nanos() ? cudaSuccess : cudaErrorNotReady; }

void add_to_trace(const Stream& stream, const char* name, std::initializer_list<Detail> details) {
  std::string& trace = lasting<Machine>().trace;
  trace += name;
  for (const Detail& detail : details) {
    trace += std::string(" ") + detail.name + "=" + std::to_string(detail.value);
  }
  trace += " stream=" + std::to_string(stream.number) + "\n";
}

}  // namespace

void stand_in::launch(cudaStream_t handle, double nanos, const char* name,
                      std::initializer_list<Detail> details) {
  Stream& stream = stream_at(handle);
  if (settings().tracing) add_to_trace(stream, name, details);
  if (stream.capture) return;

  double& slot = launch_queue[counts().launches++ % launch_queue.size()];
  const double called_at = now_nanos();
  const double queued_at = std::max(called_at, slot) + kHostNanosPerLaunch;
  const double duration = nanos + kDeviceNanosPerLaunch;
  counts().skipped_nanos += queued_at - called_at;
  counts().busy_nanos += duration;
  slot = stream.idle_at = std::max(stream.idle_at, queued_at) + duration;
}

void stand_in::wait_for_device() {
  wait_on_host(std::ranges::max(streams().all, {}, &Stream::idle_at).idle_at);
}

extern "C" {

cudaError_t cudaDeviceSynchronize() {
  const Locked locked;
  if (streams().capture) return streams().capture->invalidate(cudaErrorStreamCaptureUnsupported);
  wait_for_device();
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned, int priority) {
  const Locked locked;
  streams().all.push_back({.number = std::ssize(streams().all), .priority = priority});
  *handle = reinterpret_cast<cudaStream_t>(&streams().all.back());
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  return cudaStreamCreateWithPriority(handle, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* handle) {
  return cudaStreamCreateWithFlags(handle, cudaStreamDefault);
}

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int* priority) {
  const Locked locked;
  *priority = stream_at(handle).priority;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  const Locked locked;
  const Stream& stream = stream_at(handle);
  if (stream.capture) return stream.capture->invalidate(cudaErrorStreamCaptureUnsupported);
  wait_on_host(stream.idle_at);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  const Locked locked;
  return readiness(stream_at(handle).idle_at);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t awaited, unsigned) {
  const Locked locked;
  ++counts().stream_waits;
  Stream& stream = stream_at(handle);
  const Event& event = event_at(awaited);
  if (event.capture && event.capture == streams().capture) {
    // A stream joins a capture by waiting for one of its events. The default stream may not.
    if (stream.number == 0) return event.capture->invalidate(cudaErrorStreamCaptureImplicit);
    stream.capture = event.capture;
  } else if (stream.capture && event.recorded) {
    return stream.capture->invalidate(cudaErrorStreamCaptureIsolation);
  }
  stream.idle_at = std::max(stream.idle_at, event.completes_at);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
  *handle = reinterpret_cast<cudaEvent_t>(new Event{.flags = flags});
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* handle) {
  return cudaEventCreateWithFlags(handle, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  delete reinterpret_cast<Event*>(handle);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t on) {
  const Locked locked;
  ++counts().event_records;
  const Stream& stream = stream_at(on);
  Event& event = event_at(handle);
  event.recorded = true;
  event.completes_at = std::max(stream.idle_at, now_nanos());
  event.capture = stream.capture;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t on, unsigned) {
  return cudaEventRecord(handle, on);
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  const Locked locked;
  ++counts().event_queries;
  if (breaks_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  const Event& event = event_at(handle);
  return event.capture ? fail(cudaErrorCapturedEvent) : readiness(event.completes_at);
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  const Locked locked;
  if (breaks_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  wait_on_host(event_at(handle).completes_at);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t first, cudaEvent_t second) {
  const Locked locked;
  const Event& start = event_at(first);
  const Event& end = event_at(second);
  if (((start.flags | end.flags) & cudaEventDisableTiming) || !start.recorded || !end.recorded) {
    return fail(cudaErrorInvalidResourceHandle);
  }
  if (std::max(start.completes_at, end.completes_at) > now_nanos()) return cudaErrorNotReady;
  *milliseconds = static_cast<float>((end.completes_at - start.completes_at) / 1e6);
  return cudaSuccess;
}

}  // extern "C"
