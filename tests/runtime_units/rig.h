// One device's parts without a Runtime, a dispatcher or Python, and fakes for what lies above them.
#pragma once

#include <ATen/ops/full.h>

#include <cstring>

#include "device/cpu.h"
#include "engine/policies/registry.h"
#include "runtime/history/new_results.h"
#include "runtime/inputs/writes.h"
#include "runtime/offloading/offloadables.h"
#include "runtime/restore/buffers.h"
#include "runtime/restore/replayer.h"

#undef CHECK  // c10 has one too.
#include <catch2/catch.hpp>

namespace dtr::runtime::testing {

constexpr std::int64_t kElements = 4096;
constexpr Bytes kBytes = kElements * sizeof(float);

inline at::Tensor filled(float value, std::int64_t elements = kElements) {
  return at::full({elements}, value);
}

inline c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return checkpoint_tensor::peek_storage(*tensor.unsafeGetTensorImpl());
}
inline CheckpointStorage& ours(const at::Tensor& tensor) {
  return *CheckpointStorage::from(storage_of(tensor));
}
// Null if the tensor is plain.
inline engine::Value* value_of(const at::Tensor& tensor) {
  CheckpointStorage* storage = CheckpointStorage::from(storage_of(tensor));
  return storage != nullptr ? storage->value.load() : nullptr;
}
// Unlike PyTorch's own ways, this does not make the tensor plain.
inline float& first_of(const at::Tensor& tensor) {
  return *static_cast<float*>(storage_of(tensor)->_mutable_data_ptr_no_checks().get());
}

// Fills its result with twice the first element of its input.
struct Doubling final : replay::Recipe {
  std::vector<c10::Storage> run(std::span<const c10::Storage> inputs) const override {
    return {filled(2 * *static_cast<const float*>(inputs[0].data())).storage()};
  }
};

struct Refused : std::exception {};

struct FakeRefusals final : Refusals {
  void warn(const Shortage& shortage) override { warnings.push_back(shortage); }
  std::exception_ptr make_error(const Shortage& shortage) override {
    errors.push_back(shortage);
    return std::make_exception_ptr(Refused());
  }
  void put_off(const Shortage& shortage) override { errors.push_back(shortage); }
  std::exception_ptr make_error_after_update(Bytes /*needed*/) override {
    return std::make_exception_ptr(Refused());
  }

  std::string describe_obstacles_to_offloading() const override { return {}; }

  std::vector<Shortage> warnings;
  std::vector<Shortage> errors;
};

// Keeps copies in vectors. Like a folder's, its transfers must be waited for by the host.
struct FakeDisk final : transfer::Destination {
  struct Copy final : transfer::Copy {
    explicit Copy(FakeDisk& disk) : disk(disk) {}
    void begin(std::function<void()> work) {
      running = std::async(std::launch::deferred, [this, work = std::move(work)] {
        disk.during_wait();
        work();
      });
    }
    void begin_fetch(const transfer::Buffer& buffer) override {
      begin([this, buffer] { std::memcpy(buffer.data, bytes.data(), bytes.size()); });
    }
    void await(const transfer::Buffer& /*buffer*/) override { running.get(); }
    std::shared_future<void> job() override { return running; }
    c10::DataPtr view_on_host() override { return {bytes.data(), c10::kCPU}; }

    FakeDisk& disk;
    std::vector<char> bytes;
    std::shared_future<void> running;
  };

  std::shared_ptr<transfer::Copy> begin_store(const transfer::Buffer& buffer, Bytes size) override {
    auto copy = std::make_shared<Copy>(*this);
    copy->bytes.resize(size);
    copy->begin(
        [buffer, size, target = copy->bytes.data()] { std::memcpy(target, buffer.data, size); });
    return copy;
  }
  Bytes bytes_per_second() override { return engine::kUsualDiskBytesPerSecond; }
  Bytes automatic_limit() const override { return engine::kNoLimit; }
  std::string describe() const override { return "a fake disk"; }

  std::function<void()> during_wait = [] {};
};

// Tests derive from it, and so hold the lock throughout.
struct Rig : TrackedStorages::Listener {
  explicit Rig(device::Device& device = device::cpu()) : device(device) {
    engine.connect({&buffers, &replayer, &offloader});
    writes.add_device(guard);
    scopes.open(scope);
  }
  ~Rig() override {
    locking::catch_up();
    device.set_gate(nullptr, engine::kNoLimit, engine::kNoLimit);
  }

  void leave_room_for(Bytes bytes) {
    scope->settings.limit = device.bytes_in_use() + bytes;
    limiter.reset();
  }

  std::shared_ptr<FakeDisk> offload_to_a_disk() {
    auto disk = std::make_shared<FakeDisk>();
    scope->settings.offloading = {disk, engine::kNoLimit};
    engine.set_link(offloader.use(scope->settings.offloading));
    return disk;
  }

  // Records a call that makes `result` from `input`, by a Doubling.
  at::Tensor record(const at::Tensor& input, const std::function<at::Tensor()>& result) {
    const bool is_plain = value_of(input) == nullptr;
    const bool is_new = is_plain && held.find(storage_of(input)) == nullptr;
    const std::array source{is_new     ? &held.hold_in_place(input)
                            : is_plain ? held.find(storage_of(input))
                                       : value_of(input)};
    const std::span<engine::Value* const> tracked(source.data(), is_plain ? 0 : 1);
    ledger.begin_call(tracked, "double", nullptr);
    c10::IValue made;
    try {
      const locking::Unlocked unlocked;
      made = result();
    } catch (...) {
      ledger.abandon_call(tracked);
      throw;
    }
    const auto storage = make_checkpoint_tensor(
        {made.toTensor().unsafeGetTensorImpl(), {0, replay::Place::kWhole}}, {&made, 1}, storages);
    auto recipe = std::make_unique<Doubling>();
    recipe->results = {0};
    engine::NewValue value{
        static_cast<Bytes>(storage->nbytes()), -1,
        std::make_unique<checkpoint_tensor::Slot>(*storage, device.current_stream())};
    engine::CallInfo info{.name = "double", .cost = 1000};
    ledger.end_call(tracked, {source.data(), 1 - tracked.size()}, info, {&value, 1},
                    std::move(recipe), true);
    storage->value = value.value;
    if (is_new) ledger.release(*source[0]);
    return made.toTensor();
  }
  at::Tensor doubled(const at::Tensor& input) {
    return record(input, [&] { return filled(2 * first_of(input)); });
  }
  // Its first element, recomputed or fetched if need be.
  float read(const at::Tensor& tensor) {
    if (engine::Value* value = value_of(tensor)) engine.restore(*value);
    return first_of(tensor);
  }

  void before_turning_plain(engine::Value& /*value*/) override {}
  void on_turning_plain(CheckpointStorage& /*storage*/, const engine::Value& /*value*/,
                        Verdict reason) override {
    reasons.push_back(reason);
  }
  void on_exposed(CheckpointStorage& storage) override { storages.hand_over(storage); }
  void after_release() override {}

  locking::Lock lock;
  device::Device& device;
  std::vector<Verdict> reasons;
  std::shared_ptr<Scope> scope = std::make_shared<Scope>(Scope{.device = device.id()});
  RunningKernels kernels;
  checkpoint_tensor::Exposures exposures;
  Roles roles;
  Writes writes{kernels};
  engine::Engine engine{engine::find_policy("lru").make()};
  Scopes scopes{engine, device};
  StepTracker steps;
  SlowdownMeter slowdown;
  cost::CallStatistics statistics;
  Ledger ledger{engine, device};
  checkpoint_tensor::HeldInputs held{engine, device, exposures};
  TrackedStorages storages{engine, ledger, device, held, kernels, *this};
  History history{engine, ledger, device, held, storages, steps};
  Tenants tenants{engine};
  Offloader offloader{engine, device, scopes, slowdown};
  FakeRefusals refusals;
  Limiter limiter{engine, device, scopes, held, history, steps, slowdown, refusals, nullptr};
  InputChecks checks{device, held};
  InputGuard guard{engine, device, held, kernels, storages, limiter, checks};
  AllowedTensors allowed;
  Loans loans{engine, ledger, device, exposures, storages, writes, offloader};
  Offloadables offloadables{engine,  ledger,   device,  exposures, kernels, roles,
                            allowed, storages, limiter, offloader, loans};
  Buffers buffers{engine, ledger, device, limiter, slowdown, tenants};
  CallCosts costs{scopes, steps, statistics, slowdown, device.id()};
  Replayer replayer{device, held, kernels, storages, limiter, checks, offloader, costs};
};

}  // namespace dtr::runtime::testing
