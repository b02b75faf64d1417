// Note [Costs on an accelerator]
// Timing a kernel takes the host several calls of the driver, and most batches have shapes that
// never come again. So we time only a few calls of each family: one operator on shapes that agree
// to within a factor of two. Their time over their estimate then corrects every member's estimate:
//
//     mm([7000, 1024], [1024, 3072])   # Estimated at 220 us, and timed at 70.
//     mm([5250, 1024], [1024, 3072])   # Estimated at 165 us, so it costs 52.
//
// A family that has not been timed is corrected as the others of its kind were, on average.
#pragma once

#include <array>
#include <cstdint>
#include <unordered_map>

#include "cost/profile.h"

namespace dtr::cost {

class Calibration {
 public:
  struct Sample {
    std::uint64_t family = 0;
    Estimate estimate;
  };

  // Whether more calls of the family should be timed, beside those whose times are on their way.
  bool wants_timing(std::uint64_t family) const { return find(family).begun < kEnoughTimings; }
  void expect_timing(std::uint64_t family);
  void add_timing(const Sample& sample, engine::Nanos time);

  // Whether cost_of() is final for this family.
  bool is_timed(std::uint64_t family) const { return find(family).timings >= kEnoughTimings; }
  engine::Nanos cost_of(const Sample& sample) const;

 private:
  static constexpr int kEnoughTimings = 3;

  struct Family {
    int begun = 0;
    int timings = 0;
    double factor = 1;  // The least time over its estimate, as a pause of the host only adds.
  };
  struct Sums {
    double times = 0;
    double estimates = 0;
  };

  Family find(std::uint64_t family) const;

  std::unordered_map<std::uint64_t, Family> families_;
  std::array<Sums, Estimate::kBounds> sums_;  // Of the timed families, by Estimate::bound.
};

}  // namespace dtr::cost
