#pragma once

#include <exception>
#include <string>

#include "checkpoint_tensor/card.h"
#include "checkpoint_tensor/held_inputs.h"

namespace dtr::checkpoint_tensor {

// Replaces dtr::BudgetExceeded as the error for a limit that cannot be met.
void set_refusal_hook(std::exception_ptr (*make)(std::string message));

// Holds the limit, and decides what happens when it cannot be held, or only by thrashing.
// All but admit need the lock.
class Limiter final : private device::Gate {
 public:
  Limiter(engine::Engine& engine, device::Device& device, Scopes& scopes, const HeldInputs& held,
          Card* card)
      : engine_(engine), device_(device), scopes_(scopes), held_(held), card_(card) {}

  // Takes up the governing scope's limit, forgetting any that it had to raise.
  void reset();
  // Takes up what has been learned of the card, unless the limit has been raised.
  void follow_card();
  // See Note [Lingering].
  void set_late_backward(bool late) { late_backward_ = late; }
  bool in_late_backward() const { return late_backward_; }

  void begin_step();
  void begin_backward();
  // Names the running operator in errors, and returns the name before.
  std::string_view set_operator(std::string_view name) { return std::exchange(operator_, name); }

  // Evicts until `wanted` more bytes fit. If not even `needed` do, refuses or raises the limit.
  void reserve(Bytes needed, Bytes wanted);
  // Refuses or raises the limit if this step has recomputed too much.
  void check_thrashing();
  // Counts the operator that has just run, if it passed the limit.
  void count_overshoot();

 private:
  bool admit(Bytes least, Bytes most) override;
  void withdraw(Bytes least) override;
  bool is_strict() const;
  void drop_margin_for(Bytes request);
  void set_limit(Bytes limit);
  void raise_limit(Bytes limit, const std::string& reason);
  [[noreturn]] void refuse(const std::string& reason);
  std::string describe_shortage(Bytes request);

  engine::Engine& engine_;
  device::Device& device_;
  Scopes& scopes_;
  const HeldInputs& held_;
  Card* card_;  // Null unless the device is an accelerator.
  std::string_view operator_;
  bool late_backward_ = false;

  // The last time that strict=False raised the limit for a request.
  struct Raise {
    Bytes request = 0;
    Bytes from = 0;
    Bytes to = 0;
  } last_raise_;

  // Of the current step.
  engine::Counters start_;
  std::optional<engine::Nanos> forward_cost_;
  double extra_allowance_ = 0;
  bool under_pressure_ = false;
};

}  // namespace dtr::checkpoint_tensor
