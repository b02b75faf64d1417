// What streams.cpp and capture.cpp share. The machine's lock guards all of it.
#pragma once

#include <deque>

#include "machine.h"

namespace stand_in {

// Events keep pointing to a capture after it has ended, so none is ever freed.
struct Capture {
  // Returns `error`, which also makes the capture fail when it ends.
  cudaError_t invalidate(cudaError_t error) {
    valid = false;
    return fail(error);
  }

  unsigned long long id = 0;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  bool valid = true;
};

struct Stream {
  std::int64_t number = 0;
  int priority = 0;
  double idle_at = 0;
  Capture* capture = nullptr;
};

struct Streams {
  std::deque<Stream> all{1};   // The first is the default stream.
  Capture* capture = nullptr;  // There is one at a time.
};

inline Streams& streams() { return lasting<Streams>(); }

inline Stream& stream_at(cudaStream_t handle) {
  const bool is_default = !handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  return is_default ? streams().all.front() : *reinterpret_cast<Stream*>(handle);
}

}  // namespace stand_in
