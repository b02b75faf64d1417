#pragma once

#include <atomic>
#include <span>

#include "checkpoint_tensor/checkpoint_storage.h"
#include "checkpoint_tensor/history.h"
#include "checkpoint_tensor/limiter.h"
#include "checkpoint_tensor/placer.h"
#include "checkpoint_tensor/replayer.h"
#include "checkpoint_tensor/untracked_memory.h"
#include "device/storage_set.h"

namespace dtr::checkpoint_tensor {

// Where a call stands in the training step.
struct Phase {
  int backward_task = -1;      // Autograd's id of the running backward pass, or -1.
  bool extends_graph = false;  // Autograd has recorded it, or something since the last call.
  bool reads_checkpoints = false;
};

// One device's engine, and everything that ties it to PyTorch. Runtimes are never destroyed.
// Members need the lock unless they say otherwise; see Note [The runtime's lock].
class Runtime {
 public:
  // REQUIRES for an accelerator: the device has an index.
  static Runtime& get(c10::Device device);
  // These three need no lock. A runtime is active while a scope is open or lingers.
  static Runtime* find_active(c10::Device device);
  static bool any_active();
  static std::span<Runtime* const> all();

  // Makes it safe to change these storages, on whatever device, in a way that is not recorded.
  // Takes the lock.
  static void before_write(std::span<c10::StorageImpl* const> storages);

  void open(const std::shared_ptr<Scope>& scope, const std::optional<std::string>& log_path);
  void close(Scope& scope);
  // Throws if the file cannot be made; or, with the new log begun, if the old one was cut short.
  void start_log(Scope& scope, const std::string& path);
  void update_statistics();
  void after_fork_in_child();

  // Comes first in each call. It may turn checkpoint storages into plain ones.
  void enter(const Phase& phase);
  // Comes last in each call, also if enter threw.
  void leave();

  // Both make the storage resident and plain for good, and do nothing if it is plain already.
  // After keep, replays read it where it is; after hand_over they recompute its old contents.
  void keep(CheckpointStorage& storage);
  void hand_over(CheckpointStorage& storage);
  bool evict(CheckpointStorage& storage);
  std::int64_t evict_all();
  // Takes the lock.
  void on_storage_released(CheckpointStorage& storage);

  // REQUIRES: the runtime is active.
  const Settings& settings() const { return scopes_.governing()->settings; }
  bool is_active() const { return active_; }
  // Whether this step has begun to build autograd's graph, and has had no backward pass.
  bool is_in_forward() const { return has_graph_ && !had_backward_ && scopes_.any_open(); }
  bool is_after_backward() const { return had_backward_ && backward_task_ < 0; }

  device::Device& device() { return device_; }
  // Both are null on the CPU and the meta device.
  device::Accelerator* accelerator() { return accelerator_; }
  Placer* placer() { return placer_.get(); }
  engine::Engine& engine() { return engine_; }
  HeldInputs& held() { return held_; }
  Scopes& scopes() { return scopes_; }
  Limiter& limiter() { return limiter_; }
  UntrackedMemory& untracked() { return untracked_; }
  // See Note [What follows from gradients].
  device::StorageSet& from_gradients() { return from_gradients_; }
  device::CallStatistics& call_statistics() { return call_statistics_; }

 private:
  explicit Runtime(device::Device& device);

  void prepare_to_leave(engine::Value& value);
  void protect(std::span<c10::StorageImpl* const> storages);
  void keep_all(const std::vector<engine::Value*>& values);
  void trim_history(HistoryTrimmer::Moment moment);
  void begin_step();
  void apply_scopes();
  void use_policy(const std::string& name);
  void stop_if_idle();

  device::Device& device_;
  device::Accelerator* accelerator_ = dynamic_cast<device::Accelerator*>(&device_);
  Replayer replayer_{*this};
  std::string policy_;
  engine::Engine engine_;
  HeldInputs held_{engine_, device_};
  HistoryTrimmer trimmer_{engine_, held_};
  Scopes scopes_{engine_, device_};
  std::unique_ptr<Placer> placer_ =
      accelerator_ != nullptr ? std::make_unique<Placer>(engine_, *accelerator_, scopes_) : nullptr;
  Limiter limiter_{engine_, device_, scopes_, held_, placer_ ? &placer_->card() : nullptr};
  UntrackedMemory untracked_{engine_, device_};
  device::CallStatistics call_statistics_;
  device::StorageSet from_gradients_;
  std::atomic<bool> active_ = false;
  int open_calls_ = 0;
  std::uint64_t first_later_node_ = 0;  // Of autograd's graph, after the last scope closed.
  int backward_task_ = -1;
  // Both of this step.
  bool has_graph_ = false;
  bool had_backward_ = false;
};

}  // namespace dtr::checkpoint_tensor
