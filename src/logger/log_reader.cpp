#include "logger/log_reader.h"

#include <array>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <memory>
#include <optional>
#include <system_error>

#include "logger/record.h"
#include "logger/trace_builder.h"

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

// Without surrounding space or a byte-order mark.
std::string_view trim(std::string_view line) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  constexpr std::string_view kSpace = " \t\r";
  if (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
  line = line.substr(0, line.find_last_not_of(kSpace) + 1);
  return line.empty() ? line : line.substr(line.find_first_not_of(kSpace));
}

// Decides which records count, and ties faults to lines.
class Reader {
 public:
  Reader(std::istream& stream, const std::string& name) : stream_(stream), name_(name) {}

  Log read() {
    try {
      while (next_record()) add_record();
    } catch (const Fault& fault) {
      throw LogError(at(line_number_, fault.what()));
    }
    if (early_fault_) throw LogError(*early_fault_);
    if (records_ == 0) throw LogError(name_ + ": the file holds no complete record");
    if (builder_.awaits_results()) {
      is_cut_off_ = true;
      warnings_.push_back(at(head_line_,
                             "the log is cut off before the last MEMORY or ALIAS line "
                             "of this record, which is ignored"));
    }
    Log log = builder_.finish();
    if (log.partial.empty() && is_cut_off_) log.partial = "it was cut off";
    if (!log.partial.empty()) {
      warnings_.push_back(
          name_ + ": this log is partial: " + log.partial +
          ". A whole step needs more memory and time than it shows. Record one that "
          "completes, with no limit or under the limit 'min'");
    }
    log.warnings = std::move(warnings_);
    return log;
  }

 private:
  using Line = std::array<char, kMaxLineBytes + 1>;  // With the NUL that getline adds.

  std::string at(std::int64_t line, std::string_view cause) const {
    return name_ + ":" + std::to_string(line) + ": " + std::string(cause);
  }

  // The next line that is not blank. It is valid until the next call.
  std::optional<std::string_view> next_line() {
    while (true) {
      ++line_number_;
      stream_.getline(line_->data(), std::ssize(*line_));
      if (stream_.bad()) throw Fault("the file cannot be read");
      if (stream_.gcount() == 0) return std::nullopt;
      if (stream_.fail()) {
        throw Fault("the line is longer than the limit of " + std::to_string(kMaxLineBytes >> 20) +
                    " MiB; a log has one JSON object a line");
      }
      // The count includes the newline, which only the last line may lack.
      const std::string_view line(line_->data(), stream_.gcount() - (stream_.eof() ? 0 : 1));
      check_is_text(line);
      if (const std::string_view text = trim(line); !text.empty()) return text;
    }
  }

  bool next_record() {
    const auto line = next_line();
    if (!line) return false;
    try {
      record_.parse(*line);
    } catch (const CutOff& fault) {
      const std::int64_t number = line_number_;
      if (records_ == 0 || next_line()) throw LogError(at(number, fault.what()));
      is_cut_off_ = true;
      warnings_.push_back(at(number, "the last line is cut off, and is ignored"));
      return false;
    }
    return true;
  }

  // What precedes START does not count, but only the end of the file shows that there is no START.
  // So those records are built as usual, and their first fault waits.
  void add_record() {
    ++records_;
    if (!started_ && record_.instruction() == Instruction::kAnnotate &&
        record_.text("ANNOTATION") == "START") {
      start();
      return;
    }
    if (early_fault_) return;
    if (!builder_.awaits_results()) head_line_ = line_number_;
    try {
      builder_.add(record_);
    } catch (const Fault& fault) {
      if (started_ || is_header(record_)) throw;
      early_fault_ = at(line_number_, fault.what());
    }
    started_ = started_ || is_header(record_);
  }

  void start() {
    if (records_ > 1) {
      warnings_.push_back(
          at(line_number_, "replay begins at this START; records ignored before it: " +
                               std::to_string(records_ - 1)));
    }
    started_ = true;
    builder_ = TraceBuilder();
    early_fault_.reset();
  }

  std::istream& stream_;
  const std::string& name_;
  // It is not initialized, so only the pages that lines reach take memory.
  std::unique_ptr<Line> line_ = std::make_unique_for_overwrite<Line>();
  std::int64_t line_number_ = 0;
  Record record_;
  TraceBuilder builder_;
  bool started_ = false;
  bool is_cut_off_ = false;
  std::int64_t records_ = 0;
  std::int64_t head_line_ = 0;
  std::optional<std::string> early_fault_;
  std::vector<std::string> warnings_;
};

}  // namespace

Log read_log(std::istream& stream, const std::string& name) { return Reader(stream, name).read(); }

Log read_log(const std::string& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) {
    throw LogError(path + ": this is a folder; name a log file");
  }
  std::ifstream stream(path, std::ios::binary);
  if (!stream) throw LogError(path + ": cannot open it: " + std::generic_category().message(errno));
  return read_log(stream, path);
}

}  // namespace dtr::logger
