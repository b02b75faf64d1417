#pragma once

#include <dtr/explanation.h>

#include <memory>
#include <string>
#include <string_view>

#include "engine/link.h"
#include "engine/trace.h"
#include "logger/log_file.h"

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
  engine::Link link;
  bool exact = true;
};

// How the program stood when its log ended.
enum class Ending : std::uint8_t { kComplete, kFailed, kRefused, kNoBackward };

// Writes an engine's events as a log; docs/log-format.md specifies it. Not thread-safe.
class LogWriter : public engine::Observer {
 public:
  virtual void annotate(std::string_view text) = 0;
  // Writes the last records; later events are ignored. Destroying the writer ends it as complete.
  // kNoBackward counts only if the log has no backward pass at all.
  virtual void end(Ending ending, const Explanation& explanation) = 0;
  virtual bool has_ended() const = 0;
  // Adds all records so far to the file; more may follow. Returns the file, for the caller to
  // flush.
  virtual std::shared_ptr<LogFile> drain_to_file() = 0;
};

std::unique_ptr<LogWriter> begin_log(std::shared_ptr<LogFile> file, const LogHeader& header);

}  // namespace dtr::logger
