#pragma once

#include <c10/core/StreamGuard.h>

#include <optional>

namespace dtr::device {

bool stream_is_capturing(const c10::Stream& stream);

// Makes `stream` and its device current. If another stream of that device was current, the work
// in between is ordered after that stream's earlier work and before its later work, on the device.
class StreamDetour {
 public:
  explicit StreamDetour(std::optional<c10::Stream> stream);
  StreamDetour(const StreamDetour&) = delete;
  StreamDetour& operator=(const StreamDetour&) = delete;
  ~StreamDetour() = default;

  // Called once the work is enqueued. It can fail, so the destructor does not do it.
  void rejoin();

 private:
  std::optional<c10::Stream> stream_;
  std::optional<c10::Stream> left_;
  c10::OptionalStreamGuard guard_;
};

}  // namespace dtr::device
