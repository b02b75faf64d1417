#pragma once

#include <atomic>
#include <span>

#include "runtime/costs.h"
#include "runtime/limiter.h"
#include "runtime/log_endings.h"
#include "runtime/minimizer.h"
#include "runtime/offloadables.h"
#include "runtime/offloader.h"
#include "runtime/replayer.h"

namespace dtr::runtime {

// Joins the parts that hold one device's budget, and tells them when scopes and steps begin and
// end. Runtimes are never destroyed. Members need the lock unless they say otherwise; see Note [The
// runtime's lock].
class Runtime {
 public:
  // These four need no lock. REQUIRES for an accelerator: the device has an index.
  static Runtime& get(c10::Device device);
  // A runtime is active while a scope is open or lingers.
  static Runtime* find_active(c10::Device device);
  static bool any_active();
  static std::span<Runtime* const> all();

  // May free the lock.
  void open(const std::shared_ptr<Scope>& scope, const std::optional<std::string>& log_path);
  void close(Scope& scope);
  // Throws if the file cannot be made; or, with the new log begun, if the old one was cut short.
  void start_log(Scope& scope, const std::string& path);
  void after_fork_in_child();

  // Comes first in each call. It may free the lock, and turn checkpoint storages into plain ones.
  void enter(const AutogradPosition& position, bool reads_checkpoints);
  // Comes last in each call, also if enter threw.
  void leave();

  // REQUIRES: the runtime is active.
  const Settings& settings() const;
  bool is_active() const { return active_; }

  device::Device& device() { return device_; }
  // Both are null on the CPU and the meta device.
  device::Accelerator* accelerator() { return accelerator_; }
  Placer* placer() { return placer_.get(); }
  // What makes an event goes through the ledger instead.
  const engine::Engine& engine() const { return engine_; }
  Ledger& ledger() { return ledger_; }
  checkpoint_tensor::HeldInputs& held() { return held_; }
  TrackedStorages& storages() { return storages_; }
  Scopes& scopes() { return scopes_; }
  StepTracker& steps() { return steps_; }
  Census& census() { return census_; }
  LogEndings& log_endings() { return log_endings_; }
  const Minimizer& minimizer() const { return minimizer_; }
  Limiter& limiter() { return limiter_; }
  Offloader& offloader() { return offloader_; }
  Offloadables& offloadables() { return offloadables_; }
  // See Note [What follows from gradients].
  device::StorageSet& from_gradients() { return from_gradients_; }
  Costs& costs() { return costs_; }
  // It is kept once its backward pass has ended; see Note [Gradients by rows].
  void note_recorded_gradient() { has_recorded_gradients_ = true; }

 private:
  explicit Runtime(device::Device& device);

  void keep_gradients();
  void make_room_for(Scope& scope);
  void begin_step();
  void enter_lingering(const AutogradPosition& position, bool reads_checkpoints);
  void apply_scopes();
  void use_policy(const std::string& name);
  void stop_if_idle();

  // Each part uses only those above it. The exceptions are the first three, which the
  // engine and the storages call back.
  device::Device& device_;
  device::Accelerator* accelerator_ = dynamic_cast<device::Accelerator*>(&device_);
  Replayer replayer_{*this};
  Offloader offloader_{*this};
  Offloadables offloadables_{*this};
  std::string policy_ = Settings().policy;
  engine::Engine engine_{replayer_, engine::find_policy(policy_).make()};
  Ledger ledger_{engine_, device_};
  checkpoint_tensor::HeldInputs held_{engine_, device_};
  Scopes scopes_{engine_, device_};
  StepTracker steps_;
  std::unique_ptr<Placer> placer_ =
      accelerator_ != nullptr ? std::make_unique<Placer>(engine_, *accelerator_, scopes_) : nullptr;
  TrackedStorages storages_{
      engine_, ledger_, device_, held_, placer_.get(), offloadables_, [this] { stop_if_idle(); }};
  History history_{engine_, ledger_, device_, held_, storages_, steps_};
  Census census_{engine_, device_, scopes_, held_};
  Limiter limiter_{engine_, device_,    scopes_,
                   held_,   history_,   steps_,
                   census_, offloader_, placer_ ? &placer_->card() : nullptr};
  LogEndings log_endings_{device_.id(), scopes_, steps_, census_};
  Minimizer minimizer_;
  Costs costs_;
  device::StorageSet from_gradients_;

  std::atomic<bool> active_ = false;
  bool has_recorded_gradients_ = false;
  int open_calls_ = 0;
  std::uint64_t first_later_node_ = 0;  // Of autograd's graph, after the last scope closed.
};

}  // namespace dtr::runtime
