// Lets a replay draw the numbers of the first run, and leaves later numbers as they would have
// been.
#pragma once

#include <ATen/core/Generator.h>

#include <mutex>

#include "replay/process_state.h"

namespace dtr::replay {

at::Generator default_generator(c10::Device device);

// Spans the first run of a random operator.
class FirstDraw {
 public:
  // `passable` says that the operator draws only from its generator argument.
  FirstDraw(at::Generator source, bool passable);
  ~FirstDraw();

  const at::Generator& state_before() const { return before_; }
  // Whether the generator has moved since. REQUIRES: there is no stand-in.
  bool has_drawn();

  // If defined, what to pass to the operator. A CPU generator is often shared with loader threads,
  // which could draw between our look at its state and the kernel's. So it stays locked, and the
  // kernel draws from this copy, whose state it takes at the end.
  const at::Generator& stand_in() const { return stand_in_; }

 private:
  at::Generator source_;
  at::Generator before_;
  at::Generator stand_in_;
  std::unique_lock<std::mutex> lock_;
};

// Lends `state` to the default generator, for replaying an operator without a generator argument.
class RepeatedDraw {
 public:
  explicit RepeatedDraw(const at::Generator& state);
  ~RepeatedDraw();

 private:
  ProcessStateLock lock_;
  at::Generator generator_;
  at::Generator displaced_;
};

}  // namespace dtr::replay
