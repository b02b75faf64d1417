#pragma once

#include <cstdint>
#include <istream>
#include <optional>
#include <string>
#include <string_view>

namespace dtr::logger {

// Splits a stream into lines, holding no more than the longest allowed line in memory.
class LineReader {
 public:
  explicit LineReader(std::istream& stream) : stream_(stream) {}

  // The next line that is not blank, without surrounding space or a byte-order mark. It is valid
  // until the next call. Throws Fault if the line is too long or is not text.
  std::optional<std::string_view> next();
  // Of the line last returned or refused, from 1.
  std::int64_t number() const { return number_; }

 private:
  std::optional<std::string_view> next_raw();

  std::istream& stream_;
  std::string buffer_;
  std::size_t start_ = 0;
  std::int64_t number_ = 0;
};

}  // namespace dtr::logger
