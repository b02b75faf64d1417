#include "logger/line_reader.h"

#include <algorithm>

#include "logger/format.h"

namespace dtr::logger {
namespace {

void check_is_text(std::string_view line) {
  if (line.starts_with("\xFF\xFE") || line.starts_with("\xFE\xFF")) {
    throw Fault("the file is UTF-16; save it as UTF-8");
  }
  if (line.starts_with("\x1F\x8B") || line.starts_with("PK\x03\x04")) {
    throw Fault("the file is compressed; unpack it first");
  }
  // The JSON parser would take a NUL for the end of the line.
  if (line.find('\0') != std::string_view::npos) {
    throw Fault("the line holds a NUL byte; a log is UTF-8 text");
  }
}

}  // namespace

std::optional<std::string_view> LineReader::next() {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  constexpr std::string_view kSpace = " \t\r";
  while (auto line = next_raw()) {
    check_is_text(*line);
    if (line->starts_with(kByteOrderMark)) line->remove_prefix(kByteOrderMark.size());
    const std::size_t first = line->find_first_not_of(kSpace);
    if (first != std::string_view::npos) {
      return line->substr(first, line->find_last_not_of(kSpace) + 1 - first);
    }
  }
  return std::nullopt;
}

std::optional<std::string_view> LineReader::next_raw() {
  constexpr std::size_t kChunk = 1 << 16;
  ++number_;
  std::size_t end = buffer_.find('\n', start_);
  while (end == std::string::npos && stream_ && buffer_.size() - start_ <= kMaxLineBytes) {
    buffer_.erase(0, start_);
    start_ = 0;
    const std::size_t searched = buffer_.size();
    buffer_.resize(searched + kChunk);
    stream_.read(buffer_.data() + searched, kChunk);
    if (stream_.bad()) throw Fault("the file cannot be read");
    buffer_.resize(searched + stream_.gcount());
    end = buffer_.find('\n', searched);
  }
  if (start_ == buffer_.size()) return std::nullopt;
  end = std::min(end, buffer_.size());
  if (end - start_ > kMaxLineBytes) {
    throw Fault("the line is longer than the limit of " + std::to_string(kMaxLineBytes >> 20) +
                " MiB; a log has one JSON object a line");
  }
  const std::string_view line(buffer_.data() + start_, end - start_);
  start_ = std::min(end + 1, buffer_.size());
  return line;
}

}  // namespace dtr::logger
