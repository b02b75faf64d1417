#include "transfer/spill_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <system_error>
#include <tuple>
#include <utility>

#include "engine/contract.h"

namespace dtr::transfer {
namespace {

[[noreturn]] void fail(int error, const std::string& what) {
  throw std::system_error(error, std::generic_category(), what);
}

int open_nameless(const std::filesystem::path& folder) {
  int descriptor = open(folder.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
  if (descriptor >= 0) return descriptor;
  // Some file systems, such as NFS, make no file without a name.
  std::string name = folder / ".torch-dtr-XXXXXX";
  descriptor = mkostemp(name.data(), O_CLOEXEC);
  const int error = errno;
  if (descriptor < 0) fail(error, "cannot offload to " + folder.string());
  unlink(name.c_str());
  return descriptor;
}

engine::Bytes whole_pages(engine::Bytes bytes) {
  return engine::round_up(bytes, sysconf(_SC_PAGESIZE));
}

}  // namespace

SpillFile::SpillFile(const std::filesystem::path& folder)
    : descriptor_(open_nameless(folder)), process_(getpid()) {}

SpillFile::~SpillFile() { close(descriptor_); }

bool SpillFile::is_ours() const { return getpid() == process_; }

engine::Bytes SpillFile::reserve(Bytes bytes) {
  DTR_REQUIRE(is_ours());
  const std::scoped_lock lock(mutex_);
  if (const auto offset = free_.take(whole_pages(bytes))) return *offset;
  return std::exchange(end_, end_ + whole_pages(bytes));
}

void SpillFile::release(Bytes offset, Bytes bytes) {
  if (!is_ours()) return;
  const std::scoped_lock lock(mutex_);
  free_.add(offset, whole_pages(bytes));
  end_ = free_.take_tail(end_);
  // Pages that are written again are cheaper than new ones, so only an empty file is cut.
  if (end_ == 0) std::ignore = ftruncate(descriptor_, 0);
}

void SpillFile::write(Bytes offset, std::span<const char> bytes) const {
  while (!bytes.empty()) {
    const ssize_t done = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) fail(done < 0 ? errno : ENOSPC, "a write failed");
    bytes = bytes.subspan(done);
    offset += done;
  }
}

void SpillFile::read(Bytes offset, std::span<char> bytes) const {
  while (!bytes.empty()) {
    const ssize_t done = pread(descriptor_, bytes.data(), bytes.size(), offset);
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) fail(done < 0 ? errno : ENODATA, "a read failed");
    bytes = bytes.subspan(done);
    offset += done;
  }
}

void* SpillFile::map(Bytes offset, Bytes bytes) const {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                     descriptor_, offset);
  if (start == MAP_FAILED) fail(errno, "mapping it failed");
  return start;
}

engine::Bytes SpillFile::free_bytes() const {
  struct statvfs disk {};
  if (fstatvfs(descriptor_, &disk) != 0 || disk.f_blocks == 0) return engine::kNoLimit;
  return static_cast<Bytes>(disk.f_bavail * disk.f_frsize);
}

}  // namespace dtr::transfer
