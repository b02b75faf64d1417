#pragma once

#include <cstdint>
#include <utility>

namespace dtr::replay {

// Spans the kernel of a convolution on an accelerator; see Note [Convolution engines].
class RunningConvolution {
 public:
  enum class Run : std::uint8_t { kFirst, kReplay };

  // Calls that may share an engine have the same `engine_key`.
  RunningConvolution(std::uint64_t engine_key, Run run)
      : engine_key(engine_key), run(run), outer_(std::exchange(innermost_, this)) {}
  RunningConvolution(const RunningConvolution&) = delete;
  RunningConvolution& operator=(const RunningConvolution&) = delete;
  ~RunningConvolution() { innermost_ = outer_; }

  // Null if there is none.
  static const RunningConvolution* on_this_thread() { return innermost_; }

  const std::uint64_t engine_key;
  const Run run;

 private:
  static inline thread_local const RunningConvolution* innermost_ = nullptr;

  const RunningConvolution* outer_;
};

}  // namespace dtr::replay
