#include "simulator/budget.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <stdexcept>

#include "engine/sizes.h"
#include "logger/format.h"

namespace dtr::simulator {
namespace {

constexpr std::int64_t kOnePercent = 1'000'000'000;

// Reads a plain decimal number below a million, to nine decimals.
std::optional<std::int64_t> parse_share(std::string_view text) {
  while (text.ends_with(' ')) text.remove_suffix(1);
  double percent = 0;
  const auto [end, error] =
      std::from_chars(text.data(), text.data() + text.size(), percent, std::chars_format::fixed);
  const bool is_valid =
      error == std::errc() && end == text.data() + text.size() && text[0] != '-' && percent < 1e6;
  return is_valid ? std::optional(std::llround(percent * kOnePercent)) : std::nullopt;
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
