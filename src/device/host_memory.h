#pragma once

#include <c10/core/Allocator.h>
#include <c10/util/flat_hash_map.h>

#include <chrono>
#include <mutex>

#include "device/page_pool.h"

namespace dtr::device {

// The CPU's blocks and their sizes. All but the smallest come from the page pool while a budget is
// open, and the rest from PyTorch's own allocator. See Note [Resident memory]. Thread-safe.
class HostMemory {
 public:
  explicit HostMemory(c10::Allocator& base);

  void set_budget_open(bool open);

  // `room` is what the limit leaves after this block.
  void* allocate(Bytes bytes, Bytes room);
  // Returns its size, or 0 for a block of the base allocator that we never knew.
  Bytes free(void* block);

  // For a block that the base allocator gave out before we were loaded.
  void remember(void* block, Bytes bytes);
  bool knows(void* block);

  // To be called around fork().
  void lock() { mutex_.lock(); }
  void unlock(bool in_child) {
    has_cooler_ = has_cooler_ && !in_child;
    mutex_.unlock();
  }

 private:
  void* take_from_pool(Bytes bytes, Bytes room);
  void cool_down_soon();
  void cool_down_once_idle();

  c10::Allocator& base_;
  const Bytes most_pooled_;  // The largest block that the pool serves.
  const bool keeps_pages_;   // The user has told the C library to keep freed memory, and so do we.
  std::mutex mutex_;
  // The sizes of the base allocator's blocks. A table, not a header before each, because oneDNN
  // frees through us the blocks that it allocated before we were loaded.
  ska::flat_hash_map<void*, Bytes> base_sizes_;
  PagePool pool_;
  Bytes pool_peak_ = 0;
  bool budget_open_ = false;
  std::chrono::steady_clock::time_point closed_at_;
  bool has_cooler_ = false;  // Whether a thread is waiting to cool the pool down.
};

}  // namespace dtr::device
