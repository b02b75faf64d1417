#include "device/stopwatch.h"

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

}  // namespace dtr::device
