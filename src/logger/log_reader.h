#pragma once

#include <istream>
#include <stdexcept>
#include <string>
#include <vector>

#include "engine/trace.h"
#include "logger/log_writer.h"

namespace dtr::logger {

struct Annotation {
  std::size_t position = 0;  // How many events of the trace precede it.
  std::string text;
};

struct Log {
  int version = 0;  // 0 is the paper's format, which has no header.
  LogHeader header;
  // Uses only live ids, which count from 1. From version 1 it begins with header.untracked.
  engine::Trace trace;
  std::vector<Annotation> annotations;
  Explanation explanation;  // Of the recorded run's own peak. An older log has no holdings.
  // Why the log is not of whole steps, as a clause. Empty if it is, or does not say.
  std::string partial;
  std::vector<std::string> warnings;  // Each reads "FILE:LINE: cause", or "FILE: cause".
};

// Reads "FILE:LINE: cause", or "FILE: cause" where no line is to blame.
class LogError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Both throw LogError, and take time and memory in proportion to the log.
Log read_log(const std::string& path);
Log read_log(std::istream& stream, const std::string& name);

}  // namespace dtr::logger
