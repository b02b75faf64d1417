#include "simulator/text.h"

#include <array>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <sstream>

#include "logger/format.h"

namespace dtr::simulator {

std::string format_fixed(double value, int decimals) {
  std::ostringstream out;
  out << std::fixed << std::setprecision(decimals) << value;
  return out.str();
}

std::string format_time(engine::Nanos time) {
  if (time < 1000) return std::to_string(time) + " ns";
  double value = static_cast<double>(time) / 1000;
  for (const char* unit : {" µs", " ms"}) {
    if (value < 1000) return format_fixed(value, value < 100 ? 2 : 1) + unit;
    value /= 1000;
  }
  return format_fixed(value, 2) + " s";
}

std::string format_count(std::int64_t count) {
  std::string text = std::to_string(count);
  for (auto at = std::ssize(text) - 3; at > 0; at -= 3) text.insert(at, 1, ',');
  return text;
}

std::string format_share(std::int64_t part, std::int64_t whole) {
  const double share = whole == 0 ? 0 : static_cast<double>(part) / static_cast<double>(whole);
  return format_fixed(100 * share, 1) + "%";
}

std::string shorten(std::string_view text, std::size_t length) {
  if (text.size() <= length) return std::string(text);
  while (length > 0 && (text[length] & 0xC0) == 0x80) --length;
  return std::string(text.substr(0, length)) + "…";
}

std::string printable(std::string_view text) {
  // The way through JSON repairs the UTF-8.
  const auto valid = nlohmann::json::parse(logger::to_json_string(text)).get<std::string>();
  std::string result;
  for (std::size_t i = 0; i < valid.size(); ++i) {
    const auto byte = static_cast<unsigned char>(valid[i]);
    const bool two_byte_control = byte == 0xC2 && static_cast<unsigned char>(valid[i + 1]) < 0xA0;
    if (two_byte_control) ++i;
    if (byte < 0x20 || byte == 0x7F || two_byte_control) {
      result.append("\uFFFD");
    } else {
      result.push_back(valid[i]);
    }
  }
  return result;
}

std::string csv_field(std::string_view text) {
  std::string field = printable(text);
  // A spreadsheet evaluates what begins with one of these, even in quotes.
  const std::size_t first = field.find_first_not_of(' ');
  if (first != std::string::npos && first == field.find_first_of("=+-@")) field.insert(0, 1, '\'');
  if (field.find_first_of(",;\"") == std::string::npos) return field;
  std::ostringstream out;
  out << std::quoted(field, '"', '"');
  return out.str();
}

std::string html_text(std::string_view text) {
  constexpr std::string_view kMarkup = "&<>\"'";
  constexpr std::array kEntities{"&amp;", "&lt;", "&gt;", "&quot;", "&#39;"};
  std::string result;
  for (const char c : printable(text)) {
    const std::size_t markup = kMarkup.find(c);
    result += markup == std::string_view::npos ? std::string_view(&c, 1) : kEntities[markup];
  }
  return result;
}

}  // namespace dtr::simulator
