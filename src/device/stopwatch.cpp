#include "device/stopwatch.h"

#include <c10/core/DeviceGuard.h>

#include <utility>

#include "device/streams.h"

namespace dtr::device {
namespace {

thread_local Stopwatch* this_threads_stopwatch = nullptr;

}  // namespace

Stopwatch::Stopwatch(const c10::Stream& stream) : stream_(stream) {
  laps_.push_back(mark_time(stream));
  outer_ = std::exchange(this_threads_stopwatch, this);
}

Stopwatch::~Stopwatch() { this_threads_stopwatch = outer_; }

Laps Stopwatch::stop() {
  if (pauses_++ > 0) return {};
  laps_.push_back(mark_time(stream_));
  return std::move(laps_);
}

void Stopwatch::pause_this_threads() {
  Stopwatch* const watch = this_threads_stopwatch;
  if (watch != nullptr && watch->pauses_++ == 0) watch->laps_.push_back(mark_time(watch->stream_));
}

void Stopwatch::resume_this_threads() {
  Stopwatch* const watch = this_threads_stopwatch;
  if (watch != nullptr && --watch->pauses_ == 0) watch->laps_.push_back(mark_time(watch->stream_));
}

void PendingTimings::collect(cost::Calibration& calibration) {
  for (; !pending_.empty(); pending_.pop_front()) {
    const Laps& laps = pending_.front().laps;
    // See mark_time.
    const c10::DeviceGuard guard({laps.back().device_type(), laps.back().device_index()});
    if (!laps.back().query()) return;
    double millis = 0;
    for (std::size_t i = 0; i < laps.size(); i += 2) millis += laps[i].elapsedTime(laps[i + 1]);
    constexpr double kNanosPerMilli = 1e6;
    calibration.add_timing(pending_.front().sample,
                           static_cast<engine::Nanos>(millis * kNanosPerMilli));
  }
}

}  // namespace dtr::device
