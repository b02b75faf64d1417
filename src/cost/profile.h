// Rough speeds of devices, for costs that have not been measured.
#pragma once

#include <string_view>

#include "engine/types.h"

namespace dtr::cost {

struct Work {
  double flops = 0;
  engine::Bytes bytes_moved = 0;
  bool half_precision = false;
};

struct Estimate {
  enum class Bound : std::uint8_t { kByLaunch, kByTraffic, kByHalfArithmetic, kBySingleArithmetic };
  static constexpr std::size_t kBounds = 4;

  engine::Nanos time = 0;
  Bound bound = Bound::kByLaunch;  // What takes most of that time.
};

struct Profile {
  std::string_view name;
  engine::Bytes memory;
  double half_teraflops;  // Dense 16-bit matrix products, at the maker's peak.
  double single_teraflops;
  double terabytes_per_second;

  // The longer of the arithmetic and the memory traffic, plus a launch.
  Estimate estimate(const Work& work) const;
};

inline constexpr std::string_view kDefaultProfile = "a100-80gb";

// Throws std::invalid_argument, listing the names, if there is no such profile.
const Profile& find_profile(std::string_view name);

}  // namespace dtr::cost
