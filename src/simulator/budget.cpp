#include "simulator/budget.h"

#include <algorithm>
#include <stdexcept>

#include "engine/sizes.h"
#include "logger/format.h"

namespace dtr::simulator {
namespace {

constexpr std::int64_t kOnePercent = 1'000'000'000;

// Reads a plain decimal number; digits past the ninth decimal are dropped.
std::optional<std::int64_t> parse_share(std::string_view text) {
  constexpr std::size_t kMaxWholeDigits = 6;
  while (text.ends_with(' ')) text.remove_suffix(1);
  const std::string_view whole = text.substr(0, text.find('.'));
  const std::string_view fraction = text.substr(std::min(whole.size() + 1, text.size()));
  const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
  if (whole.size() + fraction.size() == 0 || whole.size() > kMaxWholeDigits ||
      !std::ranges::all_of(whole, is_digit) || !std::ranges::all_of(fraction, is_digit)) {
    return std::nullopt;
  }
  std::int64_t share = 0;
  for (const char digit : whole) share = share * 10 + (digit - '0') * kOnePercent;
  std::int64_t unit = kOnePercent;
  for (const char digit : fraction) share += (digit - '0') * (unit /= 10);
  return share;
}

}  // namespace

Budget::Budget(std::string_view text) : text_(text) {
  if (text == "none") return;
  if (text.ends_with('%')) {
    share_ = parse_share(text.substr(0, text.size() - 1));
    if (share_) return;
  } else if (const auto bytes = engine::parse_size(text)) {
    bytes_ = *bytes;
    return;
  }
  throw std::invalid_argument(
      "invalid budget " + logger::excerpt(text) +
      "; give a percentage of the log's unlimited peak such as '50%', 'none', " +
      std::string(engine::kSizeForms));
}

engine::Bytes Budget::resolve(engine::Bytes unlimited_peak) const {
  if (!share_) return bytes_;
  const auto bytes = static_cast<__int128>(unlimited_peak) * *share_ / kOnePercent / 100;
  return static_cast<engine::Bytes>(std::min<__int128>(bytes, engine::kNoLimit));
}

std::optional<double> Budget::percent() const {
  if (!share_) return std::nullopt;
  return static_cast<double>(*share_) / kOnePercent;
}

}  // namespace dtr::simulator
