#include "cost/profile.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>

namespace dtr::cost {
namespace {

constexpr engine::Bytes kGiB = engine::Bytes{1} << 30;

constexpr std::array kProfiles{
    Profile{"a100-40gb", 40 * kGiB, 312, 19.5, 1.555},
    Profile{"a100-80gb", 80 * kGiB, 312, 19.5, 2.039},
    Profile{"h100-80gb", 80 * kGiB, 989, 67, 3.35},
    Profile{"h200-141gb", 140 * kGiB, 989, 67, 4.8},
    Profile{"rtx4090-24gb", 24 * kGiB, 165, 82.6, 1.008},
    Profile{"t4-16gb", 15 * kGiB, 65, 8.1, 0.32},
};

// Assumed, not measured: the shares of the peak rates that kernels reach.
constexpr double kArithmeticShare = 0.65;
constexpr double kBandwidthShare = 0.8;
constexpr double kLaunchNanos = 4000;
constexpr double kTeraPerNano = 1e3;

}  // namespace

Estimate Profile::estimate(const Work& work) const {
  const double teraflops = work.half_precision ? half_teraflops : single_teraflops;
  const double arithmetic = work.flops / (teraflops * kTeraPerNano * kArithmeticShare);
  const double traffic = static_cast<double>(work.bytes_moved) /
                         (terabytes_per_second * kTeraPerNano * kBandwidthShare);
  using Bound = Estimate::Bound;
  const double running = std::max(arithmetic, traffic);
  return {static_cast<engine::Nanos>(kLaunchNanos + running),
          running < kLaunchNanos ? Bound::kByLaunch
          : traffic > arithmetic ? Bound::kByTraffic
          : work.half_precision  ? Bound::kByHalfArithmetic
                                 : Bound::kBySingleArithmetic};
}

const Profile& find_profile(std::string_view name) {
  std::string names;
  for (const Profile& profile : kProfiles) {
    if (profile.name == name) return profile;
    names.append(names.empty() ? "" : ", ").append(profile.name);
  }
  throw std::invalid_argument("unknown profile '" + std::string(name) + "'; use one of: " + names);
}

}  // namespace dtr::cost
