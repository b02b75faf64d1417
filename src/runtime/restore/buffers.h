#pragma once

#include "runtime/card/tenants.h"
#include "runtime/history/dependents.h"
#include "runtime/limit/limiter.h"

namespace dtr::runtime {

// The engine's view of real memory.
class Buffers final : public engine::Memory {
 public:
  Buffers(const engine::Engine& engine, Ledger& ledger, device::Device& device,
          const Limiter& limiter, SlowdownMeter& slowdown, Tenants& tenants)
      : engine_(engine), ledger_(ledger), device_(device), limiter_(limiter), slowdown_(slowdown),
        tenants_(tenants) {}

 private:
  Bytes bytes_in_use() override { return device_.bytes_in_use(); }

  bool may_evict(const engine::Value& value) override {
    // A holder that is none of our tensors could read the storage unseen.
    const CheckpointStorage* storage = Slot::of(value).storage();
    if (storage != nullptr &&
        std::cmp_greater(checkpoint_tensor::holders<c10::StorageImpl>(*storage),
                         storage->tensors.load())) {
      return false;
    }
    return !limiter_.is_raised() ||
           !costs_more_memory_than_it_frees(value, engine_.residency().recomputable_bytes());
  }

  void free(engine::Value& value) override {
    Slot::of(value).buffer() = c10::DataPtr(nullptr, device_.id());
    ledger_.on_freed(value.bytes);
    if (value.offloading.replays_wait) slowdown_.blame_replays_for(Slot::of(value).last_wait);
  }

  void on_new_buffer(engine::Value& value) override { tenants_.note(value); }

  const engine::Engine& engine_;
  Ledger& ledger_;
  device::Device& device_;
  const Limiter& limiter_;
  SlowdownMeter& slowdown_;
  Tenants& tenants_;
};

}  // namespace dtr::runtime
