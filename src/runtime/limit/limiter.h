// Note [Never worse than no budget]
// Evicting can make a program need more memory at one moment than plain PyTorch ever does, as a
// replay needs its inputs and its temporaries. So as long as the program would fit without us, room
// is made by letting go of history, which leads back to exactly what plain PyTorch holds:
//
//     for _ in range(1000):
//         x = x * 0.9 + noise()   # At the limit, old noise is freed, and x is not evicted.
//
// Before anything is refused, more history is let go, as far as that needs no replay.
#pragma once

#include "runtime/card/card.h"
#include "runtime/history/history.h"
#include "runtime/limit/small_results.h"
#include "runtime/scope/refusals.h"
#include "runtime/scope/slowdown_meter.h"

namespace dtr::runtime {

// Holds the limit, and decides what happens when it cannot be held, or only by thrashing.
// Whatever may evict may also free the lock; see Note [Waiting for a disk].
class Limiter final : private device::Gate {
 public:
  // `card` is null unless the device is an accelerator.
  Limiter(engine::Engine& engine, device::Device& device, Scopes& scopes, HeldInputs& held,
          History& history, StepTracker& steps, SlowdownMeter& slowdown, Refusals& refusals,
          Card* card)
      : engine_(engine), device_(device), scopes_(scopes), held_(held), history_(history),
        steps_(steps), slowdown_(slowdown), refusals_(refusals), card_(card) {}

  // Takes up the governing scope's limit, forgetting any that it had to raise.
  void reset();
  void begin_step();
  // Comes as near to a new limit as it can, and refuses nothing.
  void shrink_to(Bytes limit);

  // Starts to count a storage that the allocator never told us of, such as NumPy's, with all that
  // an allocation of it would do. The caller must not rely on any value that it has not locked.
  void notice(c10::StorageImpl& storage, std::string_view op);
  // For the copy of an input that history would like. False if it should do without.
  bool make_room_for_copy(Bytes bytes);
  // For a tensor that is to be offloadable, and is not counted yet. False if it would be refused.
  bool try_to_make_room(Bytes bytes);
  // Evicts until the bytes fit, or refuses, or raises the limit.
  void reserve(Bytes bytes, std::string_view op);
  // Refuses or raises the limit if this step has recomputed too much; see Note [Thrashing].
  void check_thrashing(std::string_view op);
  // See Note [Whole updates] for these three. The first two may refuse.
  void require_for_update(Bytes bytes);
  void refuse_after_update();
  void forget_failed_update();
  // The most that evicting could make room for.
  Bytes find_room();
  // Counts the operator that has just run, if it passed the limit.
  void count_overshoot();

  // Whether the limit has given way, as under "min" or strict=False, and will do so again.
  bool is_raised() const {
    const Scope* scope = scopes_.governing();
    return scope != nullptr && engine_.limit() > scope->settings.limit;
  }
  // What the limit left when this step began, or 0 once this step or the last has had to evict.
  Bytes room_of_calm_step() const { return under_pressure_ ? 0 : calm_room_; }

  // Smaller results stay plain.
  Bytes min_bytes() const {
    return scopes_.settings().min_bytes.value_or(small_results_.min_bytes());
  }
  void count_small_results(Bytes bytes) {
    if (steps_.phase() == StepTracker::Phase::kForward) small_results_.add(bytes);
  }

 private:
  bool admit(const locking::LockProof& lock, Bytes least, Bytes most) override;
  void withdraw(const locking::LockProof& lock, Bytes least) override;

  // By how much the bytes would pass the limit.
  Bytes excess_of(Bytes bytes) const;
  bool would_fit_plainly(Bytes bytes);
  bool let_go_instead_of_evicting(Bytes bytes);
  bool evict_for(Bytes least, Bytes most);
  void give_up(Bytes bytes, std::string_view op);
  void drop_margin_for(Bytes request);
  void set_limit(Bytes limit);
  void raise_limit(Bytes limit, const Shortage& shortage);
  [[noreturn]] void refuse(const std::exception_ptr& error);

  engine::Engine& engine_;
  device::Device& device_;
  Scopes& scopes_;
  HeldInputs& held_;
  History& history_;
  StepTracker& steps_;
  SlowdownMeter& slowdown_;
  Refusals& refusals_;
  Card* card_;

  bool has_put_off_a_refusal_ = false;  // Until the update ends.
  // The last time that strict=False raised the limit for a request.
  struct Raise {
    Bytes request = 0;
    Bytes from = 0;
    Bytes to = 0;
  } last_raise_;
  // The limit that plain PyTorch would have passed in this step or the last, or -1.
  Bytes outgrown_limit_ = -1;

  // Of the current step.
  SmallResults small_results_;
  Bytes calm_room_ = 0;
  double extra_allowance_ = 0;
  bool under_pressure_ = false;
};

}  // namespace dtr::runtime
