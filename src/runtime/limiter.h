// Note [Never worse than no budget]
// Evicting can make a program need more memory at one moment than plain PyTorch ever does, as a
// replay needs its inputs and its temporaries. So as long as the program would fit without us, room
// is made by letting go of history, which leads back to exactly what plain PyTorch holds:
//
//     x = x * 0.9 + torch.randn(n)   # At the limit, the noise goes and x stays. Nothing is
//     evicted.
//
// History goes again, as far as that needs no replay, before anything is refused.
#pragma once

#include <exception>
#include <string>

#include "runtime/advisor.h"
#include "runtime/card.h"
#include "runtime/history.h"
#include "runtime/slowdown_meter.h"
#include "runtime/small_results.h"
#include "runtime/verdict.h"

namespace dtr::runtime {

// Replaces dtr::BudgetExceeded as the error for a limit that cannot be met.
void set_refusal_hook(std::exception_ptr (*make)(std::string message, Explanation explanation));

// Holds the limit, and decides what happens when it cannot be held, or only by thrashing.
// All public members need the lock.
class Limiter final : private device::Gate {
 public:
  Limiter(engine::Engine& engine, device::Device& device, Scopes& scopes,
          checkpoint_tensor::HeldInputs& held, History& history, StepTracker& steps, Census& census,
          const Offloader& offloader, Card* card)
      : engine_(engine),
        device_(device),
        scopes_(scopes),
        held_(held),
        history_(history),
        steps_(steps),
        census_(census),
        offloader_(offloader),
        card_(card) {}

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
  bool evict_for_adoption(Bytes bytes);
  // Evicts until the bytes fit, or refuses, or raises the limit.
  void reserve(Bytes bytes, std::string_view op);
  // Refuses or raises the limit if this step has recomputed too much; see Note [Thrashing].
  void check_thrashing(std::string_view op);
  // Counts the operator that has just run, if it passed the limit.
  void count_overshoot();

  // What the limit left when this step began, or 0 once this step or the last has had to evict.
  Bytes room_of_calm_step() const { return under_pressure_ ? 0 : calm_room_; }

  // Smaller results stay plain.
  Bytes min_bytes() const {
    return scopes_.governing()->settings.min_bytes.value_or(small_results_.min_bytes());
  }
  void count_small_results(Bytes bytes) {
    if (steps_.phase() == StepTracker::Phase::kForward) small_results_.add(bytes);
  }

  // Both are of this step, and are filled by the calls and replays.
  SlowdownMeter& slowdown() { return slowdown_; }
  Advisor& advisor() { return advisor_; }

 private:
  bool admit(Bytes least, Bytes most) override;
  void withdraw(Bytes least) override;

  // By how much the bytes would pass the limit.
  Bytes excess_of(Bytes bytes) const;
  bool would_fit_plainly(Bytes bytes);
  bool let_go_instead_of_evicting(Bytes bytes);
  bool evict_for(Bytes least, Bytes most);
  void give_up(Bytes bytes, std::string_view op);
  void drop_margin_for(Bytes request);
  void set_limit(Bytes limit);
  void raise_limit(Bytes limit, Bytes request, c10::function_ref<std::string()> reason);
  Explanation explain_shortage(Bytes request);
  [[noreturn]] void refuse(const std::string& reason, Explanation explanation);
  std::string describe_shortage(Bytes request, std::string_view op);

  engine::Engine& engine_;
  device::Device& device_;
  Scopes& scopes_;
  checkpoint_tensor::HeldInputs& held_;
  History& history_;
  StepTracker& steps_;
  Census& census_;
  const Offloader& offloader_;
  Card* card_;  // Null unless the device is an accelerator.

  std::optional<std::string_view> noticing_for_;  // The operator, during notice().

  // The last time that strict=False raised the limit for a request.
  struct Raise {
    Bytes request = 0;
    Bytes from = 0;
    Bytes to = 0;
  } last_raise_;
  // The limit that plain PyTorch would have passed in this step or the last, or -1.
  Bytes outgrown_limit_ = -1;

  // Of the current step.
  SlowdownMeter slowdown_;
  Advisor advisor_;
  SmallResults small_results_;
  Bytes calm_room_ = 0;
  double extra_allowance_ = 0;
  bool under_pressure_ = false;
};

}  // namespace dtr::runtime
