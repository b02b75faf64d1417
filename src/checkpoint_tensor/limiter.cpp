#include "checkpoint_tensor/limiter.h"

#include <dtr/errors.h>

#include "checkpoint_tensor/interception.h"
#include "checkpoint_tensor/lock.h"
#include "engine/sizes.h"

namespace dtr::checkpoint_tensor {
namespace {

using engine::format_size;

std::exception_ptr (*make_refusal)(std::string) = [](std::string message) {
  return std::make_exception_ptr(BudgetExceeded(std::move(message)));
};

// A backward pass takes about twice its forward pass, which gives a step's cost before it ends.
constexpr double kStepsPerForward = 3;
// A strict budget does not give up on a step that has lost less time than this.
constexpr double kLeastThrashingNanos = 2e8;
// Once a lenient budget is broken, it spends this many steps' time on holding it, and then
// kAllowancePerRaise more before each further raise.
constexpr double kBrokenAllowance = 0.75;
constexpr double kAllowancePerRaise = 0.1;
constexpr Bytes kRaisesToEvictNothing = 16;

}  // namespace

void set_refusal_hook(std::exception_ptr (*make)(std::string)) { make_refusal = make; }

void Limiter::reset() {
  const Scope* scope = scopes_.governing();
  set_limit(scope == nullptr ? engine::kNoLimit : scope->settings.limit);
  if (card_ != nullptr) set_limit(card_->choose_working_limit());
}

void Limiter::follow_card() {
  if (card_ != nullptr && engine_.limit() <= scopes_.governing()->settings.limit) reset();
}

// The margin that is left for holes is a wish, and no reason to refuse anything.
void Limiter::drop_margin_for(Bytes request) {
  const Bytes limit = scopes_.governing()->settings.limit;
  if (engine_.limit() >= limit) return;
  // A request that fails even so teaches nothing about later steps.
  if (device_.bytes_in_use() <= limit - request) card_->give_up_margin();
  set_limit(limit);
}

void Limiter::set_limit(Bytes limit) {
  engine_.set_limit(limit);
  const Scope* scope = scopes_.governing();
  device_.set_gate(this, limit, scope != nullptr ? scope->settings.limit : engine::kNoLimit);
}

void Limiter::begin_step() {
  start_ = engine_.counters();
  forward_cost_.reset();
  extra_allowance_ = 0;
  under_pressure_ = false;
}

void Limiter::begin_backward() {
  if (!forward_cost_) forward_cost_ = engine_.counters().base_cost - start_.base_cost;
}

bool Limiter::is_strict() const {
  return scopes_.governing()->settings.strict && (scopes_.any_open() || late_backward_);
}

bool Limiter::admit(Bytes least, Bytes most) {
  const EvictionLock lock;
  if (device_.is_capturing()) return false;
  reserve(least, most);
  return engine_.limit() != engine::kNoLimit && device_.bytes_in_use() <= engine_.limit() - most;
}

void Limiter::withdraw(Bytes least) {
  const EvictionLock lock;
  if (last_raise_.request == least && last_raise_.to == engine_.limit()) {
    set_limit(std::exchange(last_raise_, {}).from);
  }
}

void Limiter::reserve(Bytes needed, Bytes wanted) {
  if (engine_.limit() == engine::kNoLimit || wanted == 0) return;
  if (device_.bytes_in_use() <= engine_.limit() - wanted) return;
  under_pressure_ = true;
  device_.sweep(true);
  if (engine_.make_room(wanted)) return;
  drop_margin_for(needed);
  if (device_.bytes_in_use() <= engine_.limit() - needed) return;
  if (is_strict()) refuse(describe_shortage(needed));
  const Bytes in_use = device_.bytes_in_use();
  last_raise_ = {needed, engine_.limit(), in_use + std::min(needed, engine::kNoLimit - in_use)};
  raise_limit(last_raise_.to, describe_shortage(needed));
}

void Limiter::check_thrashing() {
  if (!under_pressure_ || engine_.limit() == engine::kNoLimit) return;
  const Settings& settings = scopes_.governing()->settings;
  const engine::Counters& now = engine_.counters();
  const engine::Nanos base = now.base_cost - start_.base_cost;
  const double step =
      std::max(static_cast<double>(base),
               kStepsPerForward * static_cast<double>(forward_cost_.value_or(base)));
  const auto lost = static_cast<double>(now.recompute_cost - start_.recompute_cost);
  const bool broken = engine_.limit() > settings.limit;
  const double allowance =
      std::min(settings.max_slowdown - 1, broken ? kBrokenAllowance : HUGE_VAL);
  if (step == 0 || lost <= (allowance + extra_allowance_) * step) return;
  if (!broken && lost < kLeastThrashingNanos) return;

  const std::string reason =
      c10::str("the limit of ", format_size(settings.limit), " on ", device_.id(),
               " causes thrashing: when ",
               operator_.empty() ? "a tensor was read" : c10::str(operator_, " ran"),
               ", recomputation had made the step more than ", settings.max_slowdown,
               " times slower (max_slowdown), with ",
               format_size(device_.bytes_in_use() - engine_.resident_bytes()),
               " taken by tensors that cannot be recomputed");
  if (is_strict()) refuse(reason);
  extra_allowance_ = lost / step - std::min(allowance, kBrokenAllowance) + kAllowancePerRaise;
  raise_limit(engine_.limit() + engine_.recomputable_bytes() / kRaisesToEvictNothing + 1, reason);
}

void Limiter::count_overshoot() {
  if (device_.take_overshoot()) ++scopes_.unreported().overshoots;
}

void Limiter::raise_limit(Bytes limit, const std::string& reason) {
  set_limit(limit);
  if (!scopes_.any_open() && !late_backward_) return;
  if (!std::exchange(scopes_.governing()->warned, true)) {
    TORCH_WARN("torch_dtr: ", reason, ". Going over the limit, as strict=False allows.");
  }
}

void Limiter::refuse(const std::string& reason) {
  begin_step();
  const bool intercepted =
      c10::impl::tls_is_dispatch_key_included(kDispatchKey) || KernelScope::active();
  const std::exception_ptr refusal = make_refusal(
      "torch_dtr: " + reason + ". Raise the limit, use a smaller batch, or pass strict=False." +
      (intercepted ? ""
                   : " Nothing that this thread computes can be evicted until it opens a budget of "
                     "its own."));
  KernelScope::note_shortage(refusal, KernelScope::Shortage::kRefusal);
  std::rethrow_exception(refusal);
}

std::string Limiter::describe_shortage(Bytes request) {
  const Bytes in_use = device_.bytes_in_use();
  const Bytes inputs = engine_.resident_bytes();
  return c10::str(
      operator_.empty() ? "a new tensor" : operator_, " needs ", format_size(request), " on ",
      device_.id(), operator_.empty() ? ", for torch.empty or the like" : "", ", but the limit is ",
      format_size(scopes_.governing()->settings.limit), " and nothing is left to evict. In use: ",
      format_size(in_use - inputs - held_.copied_bytes()),
      " in tensors that cannot be recomputed (weights, gradients, optimizer state, batches, "
      "workspace, and what docs/limits.md lists), ",
      format_size(inputs), " in the inputs of running operators, and ",
      format_size(held_.copied_bytes()), " in copies of inputs that were overwritten");
}

}  // namespace dtr::checkpoint_tensor
