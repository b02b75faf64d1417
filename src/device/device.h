// What the runtime needs to know of one device: its memory, its streams and its clock.
//
// Note [Counting less often]
// Asking an accelerator's allocator for its count takes a quarter as long as an allocation. So:
//  - While no log or plan records the step, the count matters only near the limit or a peak. Below
//    those, an allocation does not ask, and keeps its claim until the next time that anything does.
//    The last count plus the claims is then never below the truth, as all allocations are hooked.
//  - Once the cache has been crowded, the allocator reports what it does. It is then asked only if
//    it has done something since the last time.
#pragma once

#include <c10/core/Storage.h>
#include <c10/core/Stream.h>
#include <dtr/stats.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "device/storage_map.h"
#include "engine/types.h"
#include "locking/lock.h"

namespace dtr::device {

using engine::Bytes;
using engine::Nanos;

// Asked, on the allocating thread, before an allocation that would pass the limit.
class Gate {
 public:
  virtual ~Gate() = default;
  // True if `most` bytes may fit now, false to let the allocation in regardless. Throws to refuse
  // it, which it does only if not even `least` fit.
  virtual bool admit(const locking::LockProof& lock, Bytes least, Bytes most) = 0;
  // An allocation that it was asked about has failed.
  virtual void withdraw(const locking::LockProof& lock, Bytes least) = 0;
};

// Every allocation makes a claim first, which makes the limit exact. The count is thread-safe. For
// all else but lock_for_allocation, callers hold the runtime's lock.
class Device {
 public:
  // An accelerator's allocator frees without telling us, so there the count is read from it.
  enum class Frees : std::uint8_t { kReported, kUnseen };

  // Holds room under the limit for an allocation that is about to be tried.
  class Claim {
   public:
    // Asks the gate if `most` bytes do not fit. The allocation takes at least `least`.
    Claim(Device& device, Bytes least, Bytes most);
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim();

    // The allocation has succeeded.
    void commit();
    // The same for a block from an accelerator's cache; see Note [Counting less often].
    void commit_cached();

   private:
    Device& device_;
    Bytes least_;
    Bytes bytes_;  // Claimed; 0 once committed.
    bool asked_gate_ = false;
  };

  Device(c10::Device id, Frees frees) : id_(id), frees_(frees) {}
  virtual ~Device() = default;

  c10::Device id() const { return id_; }

  // The runtime's lock, for code that runs inside one of this device's allocations.
  locking::AllocationLock lock_for_allocation() {
    return locking::AllocationLock([this] { return allocator_takes_gil(); });
  }

  // The gate is asked at `limit`. That may be above `promised`, the limit that the user has set.
  void set_gate(Gate* gate, Bytes limit, Bytes promised);
  virtual void set_budget_open(bool /*open*/) {}
  // Whether an allocation has passed the promised limit since the last call.
  bool take_overshoot() { return overshot_ && overshot_.exchange(false); }

  Bytes bytes_in_use();
  // The largest limit that the device could honour now.
  virtual Bytes capacity() = 0;
  // All of its memory, whoever holds it.
  virtual Bytes total_bytes() = 0;
  // Returns the bytes in use. `highs` receives the successive maxima of the bytes allocated, less
  // those freed, since the last reading.
  Bytes read(std::vector<Bytes>& highs);
  // Until the next call of `read`, highs below this may go unnoticed.
  void ignore_highs_below(Bytes bytes) { least_high_.store(bytes, std::memory_order_relaxed); }
  // Leaves bytes that the engine has just freed out of that growth.
  void discount(Bytes bytes);
  // The most bytes in use after an allocation since the last call, or 0.
  Bytes take_high() {
    const Bytes high = high_.load(std::memory_order_relaxed);
    high_.store(0, std::memory_order_relaxed);
    return high;
  }
  // Sets the peaks and the cache's flushes since the last call.
  virtual void take_figures(Stats& stats);

  // Starts to count a storage that the allocator never told us of. May ask the gate.
  virtual void notice(c10::StorageImpl& /*storage*/) {}
  // Stops counting such storages once they are gone; `thorough` looks at all of them.
  virtual void sweep(bool /*thorough*/) {}
  // Stops counting one now, as it is about to get another buffer.
  virtual void forget(const c10::StorageImpl& /*storage*/) {}

  // For the current stream. Asks the gate as any allocation does.
  virtual c10::DataPtr make_buffer(Bytes bytes) = 0;
  // Whether the buffer is of the device's own allocator, or has been noticed as such.
  virtual bool has_allocated(const c10::DataPtr& buffer) const = 0;
  // Copies bytes into a new buffer, `padding` bytes from its start, on the current stream.
  virtual c10::DataPtr copy(const void* source, Bytes bytes, Bytes padding) = 0;
  // Kernels choose their code, and with it their rounding, by alignment up to this many bytes.
  virtual Bytes alignment() const { return 64; }

  // Empty on a device that runs kernels in the calling thread.
  virtual std::optional<c10::Stream> current_stream() { return std::nullopt; }
  // See Note [Work that the program does not know of]. Both speak of the current stream.
  virtual void note_own_use(const c10::DataPtr& /*buffer*/, bool /*writes*/) {}
  virtual void await_own_uses(const void* /*buffer*/, bool /*writes*/) {}
  // Whether such work may have written the buffer, on any stream.
  virtual bool has_written(const c10::DataPtr& /*buffer*/) const { return false; }

  // Whether a graph is being captured, on whatever stream.
  virtual bool is_capturing() { return false; }
  // A captured graph writes this storage whenever it is launched, and nothing tells us when.
  void note_graph_write(c10::StorageImpl& storage) { graph_writes_.insert(storage); }
  bool is_written_by_graph(const c10::StorageImpl& storage) const {
    return graph_writes_.contains(&storage);
  }

 protected:
  // For bytes that exist already. May ask the gate.
  void add(Bytes bytes) { Claim(*this, bytes, bytes).commit(); }
  void remove(Bytes bytes);
  // The allocator's own count, with Frees::kUnseen. Empty if it is as it was the last time.
  virtual std::optional<Bytes> count_elsewhere() { return std::nullopt; }
  // What the limit leaves, beyond all claims.
  Bytes room() const { return limit_ - count_ - claimed_; }
  void recount(const std::scoped_lock<std::mutex>& /*of_mutex*/);

  std::mutex mutex_;

 private:
  virtual bool allocator_takes_gil() { return false; }
  void change_count(Bytes bytes);

  c10::Device id_;
  const Frees frees_;
  // With Frees::kUnseen the true count may be lower. Changed under mutex_.
  std::atomic<Bytes> count_ = 0;
  std::atomic<Bytes> claimed_ = 0;
  std::atomic<Bytes> uncounted_ = 0;  // Those of the claims that have been allocated.
  std::atomic<Bytes> least_high_ = 0;
  std::atomic<bool> changed_ = false;  // Since the last reading.
  std::atomic<Gate*> gate_ = nullptr;
  std::atomic<Bytes> limit_ = engine::kNoLimit;
  std::atomic<Bytes> promised_ = engine::kNoLimit;
  std::atomic<bool> overshot_ = false;
  std::atomic<Bytes> high_ = 0;
  Bytes peak_ = 0;
  Bytes growth_ = 0;
  std::vector<Bytes> highs_;
  StorageSet graph_writes_;
};

}  // namespace dtr::device
