#pragma once

#include <cstdint>
#include <limits>

namespace dtr::engine {

using Bytes = std::int64_t;
using Nanos = std::int64_t;

// Grows with the order of creation and is never reused.
using ValueId = std::uint64_t;

inline constexpr Bytes kNoLimit = std::numeric_limits<Bytes>::max();
inline constexpr Nanos kForever = std::numeric_limits<Nanos>::max();

constexpr double to_seconds(Nanos time) { return static_cast<double>(time) * 1e-9; }

constexpr Bytes round_up(Bytes bytes, Bytes unit) { return (bytes + unit - 1) / unit * unit; }

}  // namespace dtr::engine
