#include "engine/sizes.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdio>

namespace dtr::engine {
namespace {

std::string_view trim(std::string_view text) {
  const auto first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1);
}

std::optional<double> unit_factor(std::string unit) {
  std::ranges::transform(unit, unit.begin(),
                         [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  if (unit.empty() || unit == "b") return 1;
  const auto prefix = std::string_view("kmgt").find(unit.front());
  if (prefix == std::string_view::npos) return std::nullopt;
  const auto power = static_cast<double>(prefix + 1);
  const std::string rest = unit.substr(1);
  if (rest == "b") return std::pow(1000.0, power);
  if (rest.empty() || rest == "i" || rest == "ib") return std::pow(1024.0, power);
  return std::nullopt;
}

}  // namespace

std::optional<Bytes> parse_size(std::string_view text) {
  text = trim(text);
  if (text.empty() || text.front() == '-') return std::nullopt;
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc()) return std::nullopt;
  const auto factor = unit_factor(std::string(trim(text.substr(end - text.data()))));
  if (!factor) return std::nullopt;
  // The nudge keeps "4.35 MB" from losing a byte to binary rounding.
  const double product = number * *factor;
  const double bytes = product == std::floor(product) ? product : std::nextafter(product, HUGE_VAL);
  if (!(bytes < static_cast<double>(kNoLimit))) return std::nullopt;
  return static_cast<Bytes>(bytes);
}

std::optional<double> parse_percentage(std::string_view text) {
  text = trim(text);
  double percent = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), percent);
  const bool is_valid = error == std::errc() && trim(text.substr(end - text.data())) == "%" &&
                        percent > 0 && percent <= 100;
  return is_valid ? std::optional(percent / 100) : std::nullopt;
}

std::string format_size(Bytes bytes) {
  if (bytes > -1024 && bytes < 1024) return std::to_string(bytes) + " B";
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  double amount = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; std::abs(amount) >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  std::array<char, 48> text{};
  std::snprintf(text.data(), text.size(), "%.2f %s", amount, kUnits[unit]);
  return text.data();
}

}  // namespace dtr::engine
