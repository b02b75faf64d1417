// Times an accelerator's kernels by events, with no wait of the host.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <vector>

namespace dtr::device {

// The events around each stretch of a kernel's work, two for each.
using Laps = std::vector<c10::Event>;

// Times the kernel that this thread runs while it exists.
class Stopwatch {
 public:
  explicit Stopwatch(const c10::Stream& stream);
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  ~Stopwatch();

  // Empty if an allocation has failed meanwhile.
  Laps stop();

  // These come around each allocation, which may wait for the driver, for copies of other blocks
  // and for stores. A replay would not repeat that, so it is no part of the kernel's cost.
  static void pause_this_threads();
  static void resume_this_threads();

 private:
  c10::Stream stream_;
  Laps laps_;
  int pauses_ = 0;
  Stopwatch* outer_;
};

}  // namespace dtr::device
