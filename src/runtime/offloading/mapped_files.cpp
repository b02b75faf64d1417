#include "runtime/offloading/mapped_files.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "transfer/folder.h"

namespace dtr::runtime {
namespace {

void advise_of_pages(void* data, Bytes bytes, int advice) {
  const Bytes before = reinterpret_cast<Bytes>(data) % sysconf(_SC_PAGESIZE);
  madvise(static_cast<char*>(data) - before, before + bytes, advice);
}

}  // namespace

bool is_mapped_from_a_file(c10::StorageImpl& storage) {
  return transfer::is_mapped_copy(storage._mutable_data_ptr_no_checks()) ||
         checkpoint_tensor::is_in_private_mapping(storage);
}

void read_into_cache(void* data, Bytes bytes) {
  constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ, which older headers lack.
  locking::wait_unlocked([&] { advise_of_pages(data, bytes, kPopulateRead); });
}

void page_out(void* data, Bytes bytes) {
  constexpr int kPageOut = 21;  // MADV_PAGEOUT, likewise.
  locking::when_unlocked([=] { advise_of_pages(data, bytes, kPageOut); });
}

void detach_from_file(void* data, Bytes bytes) {
  const Bytes page = sysconf(_SC_PAGESIZE);
  const Bytes before = reinterpret_cast<Bytes>(data) % page;
  char* const start = static_cast<char*>(data) - before;
  const Bytes length = engine::round_up(before + bytes, page);
  void* const copy =
      mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (copy == MAP_FAILED) throw std::bad_alloc();
  std::memcpy(copy, start, length);
  if (mremap(copy, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, start) != MAP_FAILED) return;
  munmap(copy, length);
  throw std::bad_alloc();
}

bool is_read_from_a_file(const Argument& argument, const Settings& settings) {
  return settings.offloading.covers_models && !argument.written && argument.is_on(c10::kCPU) &&
         operators::is_ordinary(argument.impl()) && is_mapped_from_a_file(*argument.storage());
}

void page_out_what_was_loaded(const Call& call, const Settings& settings) {
  if (!call.info.has(Quirk::kCopies) && !call.info.has(Quirk::kCopiesInto)) return;
  for (const Argument& argument : call.tensors) {
    if (!is_read_from_a_file(argument, settings)) continue;
    const auto range = checkpoint_tensor::ByteRange::viewed_by(argument.impl());
    char* const start = static_cast<char*>(argument.storage()->_mutable_data_ptr_no_checks().get());
    page_out(start + range.begin, range.size());
  }
}

}  // namespace dtr::runtime
