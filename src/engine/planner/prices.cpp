#include "engine/planner/prices.h"

namespace dtr::engine::planner {
namespace {

// The price just under the target, and the share of the target over which it falls to a quarter.
constexpr double kNearPrice = 0.25;
constexpr double kNearMargin = 0.03;
// Under focus, how many moments that barely pass the target weigh as much as the peak.
constexpr double kPeakWeight = 256;

}  // namespace

void Prices::aim(Bytes target) {
  target_ = target;
  weights_.assign(schedule_.step().moments.size(), 1);
  moments_.resize(weights_.size() + 1);
}

void Prices::focus(int power) {
  const auto highest = static_cast<double>(schedule_.peak() - target_);
  schedule_.for_moments_above(target_, [&](Index moment, Bytes peak) {
    const double height = static_cast<double>(peak - target_) / highest;
    double weight = kPeakWeight;
    // Not std::pow, whose last bit differs between libraries.
    for (int i = 0; i < power; ++i) weight *= height;
    weights_[moment] += weight;
  });
}

void Prices::insist() {
  schedule_.for_moments_above(target_, [&](Index moment, Bytes) { weights_[moment] *= 2; });
}

void Prices::update() {
  const double reach = kNearMargin * static_cast<double>(target_) + 1;
  schedule_.for_moments_above(std::numeric_limits<Bytes>::min() / 4, [&](Index moment, Bytes peak) {
    const bool over = peak > target_;
    const double closeness = over ? 1 : reach / (reach + static_cast<double>(target_ - peak));
    const double price = over ? 1 : kNearPrice * closeness * closeness;
    Priced& priced = moments_[moment];
    priced.peak_op = schedule_.peak_op(moment);
    moments_[moment + 1].before = priced.before + weights_[moment] * price;
    moments_[moment + 1].over_before = priced.over_before + (over ? 1 : 0);
  });
}

double Prices::excess() {
  double excess = 0;
  schedule_.for_moments_above(target_, [&](Index moment, Bytes peak) {
    excess += weights_[moment] * static_cast<double>(peak - target_);
  });
  return excess;
}

}  // namespace dtr::engine::planner
