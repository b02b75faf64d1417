#include "cost/calibration.h"

#include <algorithm>

namespace dtr::cost {

Calibration::Family Calibration::find(std::uint64_t family) const {
  const auto found = families_.find(family);
  return found == families_.end() ? Family() : found->second;
}

void Calibration::expect_timing(std::uint64_t family) {
  constexpr std::size_t kMostFamilies = 1 << 16;
  if (families_.size() >= kMostFamilies) families_.clear();
  ++families_[family].begun;
}

void Calibration::add_timing(const Sample& sample, engine::Nanos time) {
  Family& family = families_[sample.family];
  const auto estimate = static_cast<double>(sample.estimate.time);
  constexpr engine::Nanos kLeastTime = 1000;  // Events cannot tell shorter times apart.
  const double factor = static_cast<double>(std::max(time, kLeastTime)) / estimate;
  family.factor = family.timings == 0 ? factor : std::min(family.factor, factor);
  if (++family.timings != kEnoughTimings) return;
  // An operator whose work we misjudge altogether says nothing of the device's speed.
  constexpr double kMostTellingFactor = 8;
  if (family.factor > kMostTellingFactor || family.factor < 1 / kMostTellingFactor) return;
  Sums& sums = sums_[static_cast<std::size_t>(sample.estimate.bound)];
  sums.times += family.factor * estimate;
  sums.estimates += estimate;
}

engine::Nanos Calibration::cost_of(const Sample& sample) const {
  const Family family = find(sample.family);
  const Sums& sums = sums_[static_cast<std::size_t>(sample.estimate.bound)];
  const double factor = family.timings > 0   ? family.factor
                        : sums.estimates > 0 ? sums.times / sums.estimates
                                             : 1;
  return static_cast<engine::Nanos>(factor * static_cast<double>(sample.estimate.time));
}

}  // namespace dtr::cost
