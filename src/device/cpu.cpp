#include "device/cpu.h"

#include <c10/core/CPUAllocator.h>

#include <cstring>

#include "device/host_memory.h"
#include "device/system_memory.h"

namespace dtr::device {
namespace {

thread_local bool uncounted = false;

class Cpu;
Cpu& instance();

// Takes the place of PyTorch's CPU allocator, and counts what passes.
class Cpu final : public Device, public c10::Allocator {
 public:
  Cpu() : Device(c10::kCPU, Frees::kReported), base_(*c10::GetCPUAllocator()) {
    TORCH_CHECK(base_.raw_deleter() != nullptr,
                "torch_dtr cannot count the memory of this program's custom CPU allocator, which "
                "has no raw_deleter");
  }

  c10::DataPtr allocate(std::size_t size) override {
    const auto bytes = static_cast<Bytes>(size);
    if (bytes <= 0 || uncounted) return wrap(base_.raw_allocate(size));
    Claim claim(*this, bytes, bytes);
    void* block = memory_.allocate(bytes, room());
    claim.commit();
    return wrap(block);
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* target, const void* source, std::size_t size) const override {
    default_copy_data(target, source, size);
  }

  void set_budget_open(bool open) override { memory_.set_budget_open(open); }

  Bytes capacity() override {
    // The rest is for the heap's fragments and for what Python allocates meanwhile.
    constexpr double kUsableShare = 0.85;
    return bytes_in_use() +
           static_cast<Bytes>(kUsableShare * static_cast<double>(available_system_memory()));
  }

  Bytes total_bytes() override { return total_system_memory(); }

  void notice(c10::StorageImpl& storage) override {
    c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
    if (data.get_deleter() == &release || data.get() == nullptr) return;
    if (foreign_index_.count(&storage) != 0 || memory_.knows(data.get())) return;
    const auto bytes = static_cast<Bytes>(storage.nbytes());
    sweep(foreign_.size() < kCheapSweep);
    const locking::Interference interference;
    add(bytes);
    if (interference.has_happened()) {  // Another thread may have noticed it meanwhile.
      remove(bytes);
      return notice(storage);
    }
    if (data.get() == data.get_context() &&
        data.compare_exchange_deleter(base_.raw_deleter(), &release)) {
      memory_.remember(data.get(), bytes);
    } else {
      // Others recognise mapped and borrowed memory by its deleter, so we can only watch it.
      foreign_.push_back(
          {Weak(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage)), bytes});
      foreign_index_.insert(&storage);
    }
  }

  void sweep(bool thorough) override {
    std::size_t steps = thorough ? foreign_.size() : std::min(foreign_.size(), kSweepStep);
    if (thorough) next_foreign_ = 0;
    for (; steps > 0; --steps) {
      if (next_foreign_ >= foreign_.size()) next_foreign_ = 0;
      Foreign& entry = foreign_[next_foreign_];
      if (!entry.storage.expired()) {
        ++next_foreign_;
        continue;
      }
      remove(entry.bytes);
      foreign_index_.erase(entry.storage._unsafe_get_target());
      std::swap(entry, foreign_.back());
      foreign_.pop_back();
    }
  }

  void forget(const c10::StorageImpl& storage) override {
    if (foreign_index_.erase(&storage) == 0) return;
    std::erase_if(foreign_, [&](const Foreign& entry) {
      const bool is_it = entry.storage._unsafe_get_target() == &storage;
      if (is_it) remove(entry.bytes);
      return is_it;
    });
  }

  c10::DataPtr make_buffer(Bytes bytes) override { return allocate(bytes); }

  bool has_allocated(const c10::DataPtr& buffer) const override {
    return buffer.get_deleter() == &release;
  }

  c10::DataPtr copy(const void* source, Bytes bytes, Bytes padding) override {
    c10::DataPtr buffer = allocate(padding + bytes);
    if (bytes > 0) std::memcpy(static_cast<char*>(buffer.get()) + padding, source, bytes);
    return buffer;
  }

  void lock() {
    memory_.lock();
    mutex_.lock();
  }
  void unlock(bool in_child) {
    mutex_.unlock();
    memory_.unlock(in_child);
  }

 private:
  using Weak = c10::weak_intrusive_ptr<c10::StorageImpl>;
  struct Foreign {
    Weak storage;
    Bytes bytes;
  };
  static constexpr std::size_t kSweepStep = 8;
  static constexpr std::size_t kCheapSweep = 1024;

  static c10::DataPtr wrap(void* block) { return {block, block, &release, c10::kCPU}; }

  static void release(void* block) {
    Cpu& self = instance();
    self.remove(self.memory_.free(block));
  }

  c10::Allocator& base_;
  HostMemory memory_{base_};
  std::vector<Foreign> foreign_;
  ska::flat_hash_set<const c10::StorageImpl*> foreign_index_;
  std::size_t next_foreign_ = 0;
};

Cpu& instance() {
  static auto* const device = new Cpu;
  return *device;
}

}  // namespace

Device& cpu() { return instance(); }

c10::Allocator& cpu_allocator() { return instance(); }

Uncounted::Uncounted() : before_(std::exchange(uncounted, true)) {}
Uncounted::~Uncounted() { uncounted = before_; }

void lock_cpu_allocator() { instance().lock(); }
void unlock_cpu_allocator(bool in_child) { instance().unlock(in_child); }

}  // namespace dtr::device
