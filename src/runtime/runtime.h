#pragma once

#include <atomic>
#include <span>

#include "engine/policies/registry.h"
#include "runtime/calls/call_runner.h"
#include "runtime/card/placer.h"
#include "runtime/diagnosis/refusal_writer.h"
#include "runtime/limit/minimizer.h"
#include "runtime/logs.h"
#include "runtime/process.h"
#include "runtime/restore/buffers.h"
#include "runtime/sharding/suspension.h"

namespace dtr::runtime {

// Builds the parts that hold one device's budget, and tells them when scopes, steps and calls begin
// and end. No part knows of it. Runtimes are never destroyed.
class Runtime final : private TrackedStorages::Listener {
 public:
  using LockProof = locking::LockProof;

  // Makes the runtime if there is none. REQUIRES for an accelerator: it has an index, and PyTorch
  // has initialized it.
  static Runtime& get(const LockProof& lock, c10::Device device);
  static std::span<Runtime* const> all(const LockProof& lock);
  // A runtime is active while a scope is open or lingers.
  static Runtime* find_active(const LockProof& lock, c10::Device device);
  static bool is_active_on(c10::Device device);
  static bool any_active();
  // As any_active, for our kernels. If it is false, this thread's operators stop coming to them.
  static bool is_interception_needed();

  // These may free the lock.
  void open(const std::shared_ptr<Scope>& scope, const std::optional<std::string>& log_path);
  void close(Scope& scope);
  // For a scope that stays open. It uses none of the device's streams.
  void end_log(Scope& scope);
  void run(Call& call);
  // Throws if the file cannot be made; or, with the new log begun, if the old one was cut short.
  void start_log(Scope& scope, const std::string& path);
  // Throws if a replay has read a changed input. It keeps the runtime active until that is known.
  void finish_input_checks(bool waits);
  // For an optimizer that runs on a thread with a budget.
  void on_update_begins();
  void on_update_ends();
  void after_fork_in_child();

  void set_ignores_timings(bool on) { call_costs_.ignores_timings = on; }
  void set_tiles_everything(bool on) { engine_.tiling().set_tiles_everything(on); }
  void expect_offloadable_state(bool expects) { model_state_.expects_optimizer_state = expects; }
  // What the limit "min" stands for now.
  Bytes least_limit() const { return minimizer_.limit(); }
  // Whether operators without a tensor argument are to come here; see hooks/special_kernels.h.
  bool takes_factories() const {
    return scopes_.any_open() &&
           (steps_.phase() == StepTracker::Phase::kForward || model_state_.is_making_state());
  }
  bool is_active() const { return active_; }

  // The parts that the public interface speaks to.
  device::Device& device() { return device_; }
  const engine::Engine& engine() const { return engine_; }
  Scopes& scopes() { return scopes_; }
  TrackedStorages& storages() { return storages_; }
  Limiter& limiter() { return limiter_; }
  Offloadables& offloadables() { return offloadables_; }
  Loans& loans() { return loans_; }
  Gradients& gradients() { return gradients_; }
  Suspension& suspension() { return suspension_; }
  Census& census() { return census_; }
  Logs& logs() { return logs_; }

 private:
  // What only an accelerator has.
  struct CardParts {
    CardParts(engine::Engine& engine, device::Accelerator& device, Scopes& scopes,
              const Roles& roles, Tenants& tenants, const Refusals& refusals)
        : device(device), card(engine, device, scopes, roles),
          blocks(engine, device, scopes, card, tenants), convolutions(engine, scopes, device),
          placer(device, card, blocks, convolutions, refusals) {}

    device::Accelerator& device;
    Card card;
    BlockFinder blocks;
    Convolutions convolutions;
    Placer placer;
  };

  Runtime(device::Device& device, Process& process);
  std::unique_ptr<CardParts> make_card_parts();

  void before_turning_plain(engine::Value& value) override;
  void on_turning_plain(CheckpointStorage& storage, const engine::Value& value,
                        Verdict reason) override;
  void on_exposed(CheckpointStorage& storage) override;
  void after_release() override { stop_if_idle(); }

  void make_room_for(Scope& scope);
  void enter(const OpenCall& open);
  void enter_lingering(const Circumstances& at);
  void leave();
  void begin_step();
  void apply_scopes();
  void use_policy(const std::string& name);
  // A policy that remembered earlier steps would do what a new log alone cannot predict.
  void forget_earlier_steps() { use_policy(policy_); }
  void stop_if_idle();

  // Each part is given only parts above it.
  device::Device& device_;
  Process& process_;
  std::string policy_ = Settings().policy;
  engine::Engine engine_{engine::find_policy(policy_).make()};
  Scopes scopes_{engine_, device_};
  StepTracker steps_;
  SlowdownMeter slowdown_;
  cost::CallStatistics statistics_;
  CallCosts call_costs_{scopes_, steps_, statistics_, slowdown_, device_.id()};

  Ledger ledger_{engine_, device_};
  HeldInputs held_{engine_, device_, process_.exposures};
  TrackedStorages storages_{engine_, ledger_, device_, held_, process_.kernels, *this};
  History history_{engine_, ledger_, device_, held_, storages_, steps_};
  Tenants tenants_{engine_};
  Offloader offloader_{engine_, device_, scopes_, slowdown_};

  Census census_{engine_, device_, scopes_, held_, process_.roles, process_.origins};
  Advisor advisor_;
  Attribution attribution_{process_.origins, advisor_};
  RefusalWriter refusals_{engine_,   device_,    scopes_, steps_,
                          slowdown_, offloader_, census_, advisor_};
  Logs logs_{engine_, ledger_, device_, scopes_, steps_, process_.roles, census_};

  std::unique_ptr<CardParts> card_ = make_card_parts();  // Null unless it is an accelerator.
  Limiter limiter_{engine_,   device_,   scopes_,
                   held_,     history_,  steps_,
                   slowdown_, refusals_, card_ ? &card_->card : nullptr};
  Minimizer minimizer_;
  InputChecks checks_{device_, held_};
  InputGuard guard_{engine_, device_, held_, process_.kernels, storages_, limiter_, checks_};
  Suspension suspension_{engine_,          device_,   scopes_,        held_,
                         process_.kernels, storages_, process_.writes};

  Loans loans_{engine_,   ledger_,         device_,   process_.exposures,
               storages_, process_.writes, offloader_};
  Offloadables offloadables_{
      engine_,        ledger_,          device_,   process_.exposures, process_.kernels,
      process_.roles, process_.allowed, storages_, limiter_,           offloader_,
      loans_};
  OffloadedResults offloaded_results_{engine_, device_, storages_, offloadables_};
  ModelState model_state_{engine_,   scopes_,  steps_,       process_.allowed,
                          storages_, limiter_, offloadables_};

  Buffers buffers_{engine_, ledger_, device_, limiter_, slowdown_, tenants_};
  Replayer replayer_{device_,  held_,   process_.kernels, storages_,
                     limiter_, checks_, offloader_,       call_costs_};

  Gradients gradients_{engine_, scopes_, steps_, storages_};
  RowPlanner rows_{engine_, scopes_, held_, process_.roles, limiter_};
  Classifier classifier_{device_, scopes_, held_, gradients_, rows_};
  Finisher finisher_{ledger_,      device_,      limiter_,
                     gradients_,   call_costs_,  offloaded_results_,
                     model_state_, attribution_, card_ ? &card_->blocks : nullptr};
  Recording::Parts recording_parts_{engine_, ledger_,   device_,  scopes_, process_.roles,
                                    held_,   storages_, limiter_, checks_, gradients_};
  CallRunner calls_{recording_parts_, process_.kernels, rows_,     classifier_, guard_,
                    process_.writes,  offloader_,       replayer_, finisher_};

  std::atomic<bool> active_ = false;
  int open_calls_ = 0;
  std::uint64_t first_later_node_ = 0;  // Of autograd's graph, after the last scope closed.
};

}  // namespace dtr::runtime
