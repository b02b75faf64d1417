#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "engine/trace.h"

namespace dtr::logger {

// The circumstances of a recording.
struct LogHeader {
  std::string device;
  std::string policy;
  engine::Bytes limit = engine::kNoLimit;
  // The device profile that estimated the costs; empty if they were measured.
  std::string cost_profile;
  // Memory outside the engine when the log begins: weights, optimizer state, the batch.
  engine::Bytes untracked = 0;
};

// Writes an engine's events as a log; docs/log-format.md specifies it. Not thread-safe.
class LogWriter : public engine::Observer {
 public:
  virtual void annotate(std::string_view text) = 0;
  // Leaves a complete log on disk; more events may follow. Throws std::runtime_error if any write
  // failed, which on_event never does.
  virtual void flush() = 0;
  // For a forked child: closes the file without writing what the parent has buffered.
  virtual void abandon() = 0;
};

// Throws std::system_error if the file cannot be created.
std::unique_ptr<LogWriter> open_log(const std::string& path, const LogHeader& header);

}  // namespace dtr::logger
