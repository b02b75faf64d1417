#pragma once

#include <c10/core/StreamGuard.h>
#include <c10/util/flat_hash_map.h>

#include <c10/core/Event.h>
#include <optional>
#include <vector>

namespace dtr::device {

bool stream_is_capturing(const c10::Stream& stream);

// Makes later work on `then` wait, on the device, for the work that `first` has now.
void order(const c10::Stream& first, const c10::Stream& then);

// An event that can be timed, after the work that the stream has now.
c10::Event mark_time(const c10::Stream& stream);

// Note [Work that the program does not know of]
// A program orders its streams with events, which cover its own kernels but not our replays:
//
//     y = f(x)  # on stream A
//     B.wait_stream(A)
//     ...       # y is evicted, and recomputed on A
//     g(y)      # on B, which has not waited for that
//     x.zero_() # nor for the replay's reading of x
//
// So we remember which buffers our work has used on which stream, and order any other stream that
// comes to them. An address outlives its buffer here, which costs at worst a needless wait.
class OwnUses {
 public:
  void note(const void* buffer, const c10::Stream& stream, bool writes);
  // Makes `stream` wait for whatever its use of the buffer conflicts with.
  void await(const void* buffer, const c10::Stream& stream, bool writes);
  bool has_written(const void* buffer) const;
  bool any_beside(const c10::Stream& stream) const {
    return lanes_.size() > 1 || (!lanes_.empty() && lanes_.front().stream != stream);
  }

 private:
  struct Lane {
    c10::Stream stream;
    ska::flat_hash_map<const void*, bool> written;  // By buffer; false if only read.
    std::vector<c10::Stream> caught_up;             // These have waited for all of it.
  };

  std::vector<Lane> lanes_;
};

// Makes `stream` and its device current. If another stream of that device was current, the work
// in between is ordered after that stream's earlier work and before its later work, on the device.
class StreamDetour {
 public:
  explicit StreamDetour(std::optional<c10::Stream> stream);

  // Called once the work is enqueued. It can fail, so the destructor does not do it.
  void rejoin();

 private:
  std::optional<c10::Stream> stream_;
  std::optional<c10::Stream> left_;
  c10::OptionalStreamGuard guard_;
};

}  // namespace dtr::device
