// Any device with a caching allocator. The same code serves CUDA and the tests' simulated device.
// Nothing here but empty_cache waits for the device.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "device/block_cache.h"
#include "device/device.h"
#include "device/streams.h"

namespace dtr::device {

// Serves the allocations of all threads in the allocator's place; see Note [Hooking the allocator].
class Supplier {
 public:
  virtual ~Supplier() = default;
  virtual c10::DataPtr supply(Bytes bytes) = 0;
  // How large a workspace a library may choose. `cached` is the allocator's own answer.
  virtual Bytes room_for_workspace(Bytes cached) = 0;
};

class Accelerator final : public Device {
 public:
  // Throws a ValueError if the allocator does not count. REQUIRES: the device has an index, and
  // has been initialized.
  explicit Accelerator(c10::Device id);

  // For the hook that sends the allocator's requests to the supplier. `unhooked` goes past it.
  using Allocate = c10::DataPtr (*)(c10::Allocator*, std::size_t);
  c10::Allocator& allocator() { return allocator_; }
  void set_unhooked_allocate(Allocate unhooked) { unhooked_allocate_ = unhooked; }

  // Null leaves the allocator to itself.
  void set_supplier(Supplier* supplier) { supplier_ = supplier; }
  static Supplier* supplier_of(c10::Device id);
  // Null unless that is an accelerator which has had a budget.
  static Accelerator* find(c10::Device id);

  // These go past the supplier and the gate, and need no lock. The first may flush the cache, and
  // throws if it finds no memory. The second gives a null pointer rather than ask the driver.
  c10::DataPtr allocate(Bytes bytes);
  c10::DataPtr take_cached(Bytes bytes);
  BlockCache& cache() { return *cache_; }
  void empty_cache() { allocator_.emptyCache(); }
  // The most that the allocator could hold now, beside other processes and within its fraction.
  Bytes ceiling();
  Bytes reserved_bytes();
  // Since the process began.
  std::int64_t flushes() const { return flushes_; }
  // Whether a library may ever have seen an allocation fail, and changed its algorithm for that.
  bool has_shown_a_failure() const { return has_shown_a_failure_; }
  void note_failure_shown() { has_shown_a_failure_ = true; }

  Bytes capacity() override;
  Bytes total_bytes() override;
  void take_figures(Stats& stats) override;
  c10::DataPtr make_buffer(Bytes bytes) override;
  bool has_allocated(const c10::DataPtr& buffer) const override;
  c10::DataPtr copy(const void* source, Bytes bytes, Bytes padding) override;
  // Copies the buffer into `block`, which then takes its place.
  void relocate(c10::DataPtr& buffer, c10::DataPtr block, Bytes bytes);
  Bytes alignment() const override;

  std::optional<c10::Stream> current_stream() override { return backend_.getStream(id()); }
  void note_own_use(const c10::DataPtr& buffer, bool writes) override;
  void await_own_uses(const void* buffer, bool writes) override;
  bool has_written(const c10::DataPtr& buffer) const override {
    return own_uses_.has_written(buffer.get());
  }
  bool is_capturing() override { return is_capturing(backend_.getStream(id())); }
  bool is_capturing(const c10::Stream& current);
  bool has_own_uses_beside(const c10::Stream& stream) const { return own_uses_.any_beside(stream); }

 private:
  bool allocator_takes_gil() override { return cache_->records_history(); }
  void copy_into(const c10::DataPtr& target, const void* source, Bytes bytes, Bytes padding);
  std::optional<Bytes> count_elsewhere() override;

  c10::DeviceAllocator& allocator_;
  c10::impl::VirtualGuardImpl backend_;
  std::unique_ptr<BlockCache> cache_;
  std::atomic<Allocate> unhooked_allocate_ = nullptr;
  std::atomic<Supplier*> supplier_ = nullptr;
  Bytes capacity_ = 0;

  // As of the last count. Guarded by Device::mutex_.
  Bytes reserved_ = 0;
  Bytes reserved_peak_ = 0;
  std::int64_t allocators_flushes_ = 0;
  std::int64_t reported_flushes_ = 0;
  std::atomic<std::int64_t> flushes_ = 0;
  std::int64_t allocators_failures_ = 0;
  std::atomic<std::int64_t> own_failures_ = 0;  // In our calls of it, since then.
  std::atomic<bool> has_shown_a_failure_ = false;

  OwnUses own_uses_;
  std::optional<c10::Stream> captured_;
};

}  // namespace dtr::device
