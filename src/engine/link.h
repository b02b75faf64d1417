#pragma once

#include <algorithm>

#include "engine/types.h"

namespace dtr::engine {

// Where nothing can be measured: about what PCIe 4.0 with 16 lanes and an NVMe disk give.
inline constexpr Bytes kUsualHostBytesPerSecond = 25'000'000'000;
inline constexpr Bytes kUsualDiskBytesPerSecond = 2'000'000'000;

// The way to where offloaded values are kept, as decisions see it; see Note [Transfers].
struct Link {
  Bytes bytes_per_second = 0;  // In each direction. 0 if nothing may be offloaded.
  Bytes capacity = kNoLimit;

  bool is_open() const { return bytes_per_second > 0; }

  // Of one transfer.
  Nanos time(Bytes bytes) const {
    if (!is_open()) return 0;
    constexpr double kLatency = 10'000;
    constexpr double kLongest = 0x1p40;  // So that sums cannot overflow.
    const double seconds = static_cast<double>(bytes) / static_cast<double>(bytes_per_second);
    return static_cast<Nanos>(std::min(kLatency + seconds * 1e9, kLongest));
  }

  bool operator==(const Link&) const = default;
};

// One direction of a link. Its transfers run one after another.
class Lane {
 public:
  // Returns when the transfer ends.
  Nanos enqueue(Nanos now, Nanos duration) { return idle_at_ = std::max(idle_at_, now) + duration; }

 private:
  Nanos idle_at_ = 0;
};

}  // namespace dtr::engine
