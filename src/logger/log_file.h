#pragma once

#include <unistd.h>

#include <functional>
#include <memory>
#include <mutex>
#include <string>

namespace dtr::logger {

// The file of a log. add() only buffers text, so the runtime can call it under its lock, and have
// the write happen afterwards. Thread-safe. A forked child writes nothing.
class LogFile : public std::enable_shared_from_this<LogFile> {
 public:
  // Decides when work on the disk runs.
  using Scheduler = std::function<void(std::function<void()> write)>;

  // Throws std::system_error if the file cannot be created.
  LogFile(std::string path, Scheduler schedule);
  LogFile(const LogFile&) = delete;
  LogFile& operator=(const LogFile&) = delete;
  ~LogFile();

  void add(const std::string& text);
  // Writes all text so far. Throws std::system_error if any write has failed.
  void flush();

 private:
  int write_added_text();

  const std::string path_;
  const Scheduler schedule_;
  const int descriptor_;
  const pid_t process_ = getpid();
  std::mutex adding_;
  std::string added_;
  std::mutex writing_;
  int error_ = 0;
};

}  // namespace dtr::logger
