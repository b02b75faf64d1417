#include "runtime/limiter.h"

#include <c10/util/ScopeExit.h>
#include <dtr/errors.h>

#include "checkpoint_tensor/kernel_scope.h"
#include "engine/sizes.h"
#include "explanation/summary.h"
#include "locking/lock.h"
#include "runtime/autograd_clock.h"

namespace dtr::runtime {
namespace {

using checkpoint_tensor::KernelScope;
using engine::format_size;

std::exception_ptr (*make_refusal)(std::string, Explanation) = [](std::string message,
                                                                  Explanation explanation) {
  return std::make_exception_ptr(BudgetExceeded(std::move(message), std::move(explanation)));
};

// The batch-size finders of accelerate and Lightning know an out-of-memory error only by its words.
const char* words_for_finders(c10::Device device) {
  return device.is_cuda() ? "CUDA out of memory." : "DefaultCPUAllocator: can't allocate memory.";
}

// A strict budget does not give up on a step that has lost less time than this.
constexpr double kLeastThrashingNanos = 2e8;
// Once a lenient budget is broken, it spends this many steps' time on holding it, and then
// kAllowancePerRaise more before each further raise.
constexpr double kBrokenAllowance = 0.75;
constexpr double kAllowancePerRaise = 0.1;
constexpr Bytes kRaisesToEvictNothing = 16;

}  // namespace

void set_refusal_hook(std::exception_ptr (*make)(std::string, Explanation)) { make_refusal = make; }

void Limiter::reset() {
  const Scope* scope = scopes_.governing();
  const Bytes limit = scope == nullptr ? engine::kNoLimit : scope->settings.limit;
  calm_room_ = std::min(calm_room_, limit);
  set_limit(limit);
  if (card_ != nullptr) set_limit(card_->choose_working_limit());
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
  const bool is_promised = scope != nullptr && !scope->settings.minimal;
  device_.set_gate(this, limit, is_promised ? scope->settings.limit : engine::kNoLimit);
}

void Limiter::begin_step() {
  slowdown_.begin_step(engine_.next_id());
  advisor_.begin_step();
  extra_allowance_ = 0;
  const Bytes limit = scopes_.governing()->settings.limit;
  small_results_.begin_step(limit, limit - (device_.bytes_in_use() - engine_.resident_bytes()),
                            under_pressure_);
  calm_room_ = under_pressure_ ? 0 : std::max<Bytes>(limit - device_.bytes_in_use(), 0);
  if (!std::exchange(under_pressure_, false)) outgrown_limit_ = -1;
  // Takes up what has been learned of the card, unless the limit has been raised.
  if (card_ != nullptr && engine_.limit() <= limit) reset();
}

Bytes Limiter::excess_of(Bytes bytes) const {
  if (engine_.limit() == engine::kNoLimit) return 0;
  const Bytes room = engine_.limit() - device_.bytes_in_use();
  return room >= bytes ? 0 : std::min(bytes, engine::kNoLimit / 2) - room;
}

// Training has much to evict, and letting go of history can take that away for the rest of the
// step. So there it must fit with a little to spare, and is not asked again once it has not.
bool Limiter::would_fit_plainly(Bytes bytes) {
  constexpr Bytes kSpareParts = 100;
  if (steps_.has_graph() && outgrown_limit_ == engine_.limit()) return false;
  const Bytes spare = steps_.has_graph() ? engine_.resident_bytes() / kSpareParts : 0;
  const Bytes evicted = std::max<Bytes>(
      engine_.recomputable_bytes() + engine_.offloadable_bytes() - engine_.resident_bytes(), 0);
  return excess_of(bytes) + evicted + spare <= held_.count_abandoned();
}

// See Note [Never worse than no budget].
bool Limiter::let_go_instead_of_evicting(Bytes bytes) {
  if (excess_of(bytes) == 0) return false;
  device_.sweep(true);
  if (excess_of(bytes) == 0) return false;
  return (would_fit_plainly(bytes) && history_.let_go_of(excess_of(bytes))) ||
         history_.trim_before_evicting();
}

// Makes room for `most` bytes if it can. False if not even `least` fit.
bool Limiter::evict_for(Bytes least, Bytes most) {
  if (excess_of(most) == 0) return true;
  device_.sweep(true);
  under_pressure_ = true;
  outgrown_limit_ = engine_.limit();
  if (engine_.make_room(most)) return true;
  drop_margin_for(least);
  return excess_of(least) == 0;
}

// Where history is let go, the allocator asks again if that was not enough.
bool Limiter::admit(Bytes least, Bytes most) {
  const auto lock = device_.lock_for_allocation();
  if (!lock || device_.is_capturing()) return false;
  // Any other allocation under the lock is for a copy, whose maker may be looking at history.
  const bool may_let_go = locking::is_outermost_lock() || noticing_for_;
  if (may_let_go && let_go_instead_of_evicting(most)) return true;
  if (!evict_for(least, most)) {
    if (may_let_go && history_.let_go_of(excess_of(least))) return true;
    give_up(least, noticing_for_.value_or(KernelScope::name()));
  }
  return engine_.limit() != engine::kNoLimit && excess_of(most) == 0;
}

void Limiter::notice(c10::StorageImpl& storage, std::string_view op) {
  noticing_for_ = op;
  const auto end = c10::make_scope_exit([&] { noticing_for_.reset(); });
  device_.notice(storage);
}

void Limiter::withdraw(Bytes least) {
  const auto lock = device_.lock_for_allocation();
  if (lock && last_raise_.request == least && last_raise_.to == engine_.limit()) {
    set_limit(std::exchange(last_raise_, {}).from);
  }
}

void Limiter::shrink_to(Bytes limit) {
  engine_.set_limit(limit);
  while (let_go_instead_of_evicting(0)) {
  }
  static_cast<void>(engine_.make_room(0));
}

bool Limiter::make_room_for_copy(Bytes bytes) {
  return excess_of(bytes) == 0 || (outgrown_limit_ == engine_.limit() && evict_for(bytes, bytes));
}

bool Limiter::evict_for_adoption(Bytes bytes) {
  return engine_.make_room(bytes + device_.alignment()) || !scopes_.any_open();
}

void Limiter::reserve(Bytes bytes, std::string_view op) {
  if (bytes > 0 && !evict_for(bytes, bytes)) give_up(bytes, op);
}

void Limiter::give_up(Bytes bytes, std::string_view op) {
  const Bytes in_use = device_.bytes_in_use();
  const Raise raise{bytes, engine_.limit(), in_use + std::min(bytes, engine::kNoLimit - in_use)};
  raise_limit(raise.to, bytes, [&] { return describe_shortage(bytes, op); });
  last_raise_ = raise;
}

void Limiter::check_thrashing(std::string_view op) {
  if (!under_pressure_ || engine_.limit() == engine::kNoLimit) return;
  const Settings& settings = scopes_.governing()->settings;
  const double step = slowdown_.plain_cost();
  const auto lost = static_cast<double>(slowdown_.lost());
  // Once the least limit is known, raising it a little is no reason to give it up.
  const bool broken = engine_.limit() > settings.limit && !(settings.minimal && settings.limit > 0);
  const double allowance =
      std::min(settings.max_slowdown - 1, broken ? kBrokenAllowance : HUGE_VAL);
  if (step == 0 || lost <= (allowance + extra_allowance_) * step) return;
  if (!broken && !settings.minimal && lost < kLeastThrashingNanos) return;

  const auto reason = [&] {
    return c10::str("the limit of ", format_size(settings.limit), " on ", device_.id(),
                    " causes thrashing: when ", op,
                    " was due to run again, recomputation had made the "
                    "step more than ",
                    settings.max_slowdown, " times slower (max_slowdown), with ",
                    format_size(device_.bytes_in_use() - engine_.resident_bytes()),
                    " taken by tensors that cannot be recomputed");
  };
  raise_limit(engine_.limit() + engine_.recomputable_bytes() / kRaisesToEvictNothing + 1, 0,
              reason);
  const double next_allowance =
      settings.minimal ? allowance : std::min(allowance, kBrokenAllowance);
  extra_allowance_ = lost / step - next_allowance + kAllowancePerRaise;
}

void Limiter::count_overshoot() {
  if (device_.take_overshoot()) ++scopes_.unreported().overshoots;
}

// A strict budget refuses instead.
void Limiter::raise_limit(Bytes limit, Bytes request, c10::function_ref<std::string()> reason) {
  Scope& scope = *scopes_.governing();
  const bool is_promised = scopes_.is_binding() && !scope.settings.minimal;
  if (is_promised && scope.settings.strict) refuse(reason(), explain_shortage(request));
  if (is_promised && !std::exchange(scope.warned, true)) {
    const Explanation explanation = explain_shortage(request);
    TORCH_WARN("torch_dtr: ", reason(),
               ". Going over the limit, as strict=False allows. A limit of \"",
               spell_suggestion(explanation.suggested_limit_bytes.value_or(0)), "\" should hold.\n",
               explanation::format(explanation));
  }
  set_limit(limit);
}

Explanation Limiter::explain_shortage(Bytes request) {
  const Scope& scope = *scopes_.governing();
  const Snapshot now = census_.take();
  Explanation explanation = census_.explain(now, now.in_use, scope);
  explanation.requested_bytes = request;
  explanation.suggested_limit_bytes = advisor_.suggest_limit(
      now, {.limit = scope.settings.limit,
            .request = request,
            .recomputable = engine_.recomputable_bytes(),
            .is_in_forward = steps_.phase() != StepTracker::Phase::kBackward});
  return explanation;
}

void Limiter::refuse(const std::string& reason, Explanation explanation) {
  slowdown_.forgive();
  steps_.on_failure();
  note_refusal();
  scopes_.note_ending(logger::Ending::kRefused);
  const bool intercepted =
      c10::impl::tls_is_dispatch_key_included(checkpoint_tensor::kDispatchKey) ||
      KernelScope::active();
  std::string message = c10::str(
      "torch_dtr: ", reason, ". Raise the limit to \"",
      spell_suggestion(explanation.suggested_limit_bytes.value_or(0)),
      "\", which should be enough, or let the limit \"min\" find the least. Or use a smaller "
      "batch, or pass strict=False.",
      offloader_.describe_obstacles(),
      intercepted ? ""
                  : " Nothing that this thread computes can be evicted until it opens a budget of "
                    "its own.",
      "\n", explanation::format(explanation),
      "\n(For batch-size finders: ", words_for_finders(device_.id()), ")");
  const std::exception_ptr refusal = make_refusal(std::move(message), std::move(explanation));
  KernelScope::note_shortage(refusal, KernelScope::Shortage::kRefusal);
  std::rethrow_exception(refusal);
}

std::string Limiter::describe_shortage(Bytes request, std::string_view op) {
  return c10::str(
      op.empty() ? "a new tensor" : op, " needs ", format_size(request), " on ", device_.id(),
      op.empty() && !KernelScope::active() ? ", for torch.empty or the like" : "",
      ", but the limit is ", format_size(scopes_.governing()->settings.limit),
      " and nothing is left to evict: what is in use cannot be recomputed, or is being read");
}

}  // namespace dtr::runtime
