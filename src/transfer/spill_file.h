#pragma once

#include <sys/types.h>

#include <filesystem>
#include <mutex>
#include <span>

#include "transfer/free_ranges.h"

namespace dtr::transfer {

// A file that has no name, so that only this user's process can reach it, and it vanishes however
// the process ends. Thread-safe. Failures are std::system_error.
class SpillFile {
 public:
  using Bytes = engine::Bytes;

  explicit SpillFile(const std::filesystem::path& folder);
  SpillFile(const SpillFile&) = delete;
  SpillFile& operator=(const SpillFile&) = delete;
  ~SpillFile();

  // Returns the offset of whole pages for so many bytes. REQUIRES: is_ours().
  Bytes reserve(Bytes bytes);
  void release(Bytes offset, Bytes bytes);

  void write(Bytes offset, std::span<const char> bytes) const;
  void read(Bytes offset, std::span<char> bytes) const;
  // Writes to the mapping do not reach the file. REQUIRES: the offset is that of a page.
  void* map(Bytes offset, Bytes bytes) const;

  // False in a forked child, which may only read.
  bool is_ours() const;
  // Of the disk.
  Bytes free_bytes() const;

 private:
  int descriptor_;
  pid_t process_;
  std::mutex mutex_;
  FreeRanges free_;
  Bytes end_ = 0;  // Of the last reservation.
};

}  // namespace dtr::transfer
