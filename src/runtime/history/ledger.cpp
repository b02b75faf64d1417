#include "runtime/history/ledger.h"

#include <c10/util/ScopeExit.h>

#include "checkpoint_tensor/kernel_scope.h"
#include "engine/contract.h"

namespace dtr::runtime {

void Ledger::begin_call(Values inputs, std::string_view name, engine::CallByRows* by_rows) {
  report();
  const auto restores = [&] {
    return engine_.counters().recomputed_ops + engine_.counters().fetches;
  };
  const std::int64_t before = restores();
  try {
    engine_.begin_call(inputs, name, by_rows);
  } catch (...) {
    pass_over();
    throw;
  }
  if (restores() != before) pass_over();
}

void Ledger::end_call(Values inputs, Values held_inputs, engine::CallInfo& info,
                      std::span<engine::NewValue> results, std::unique_ptr<engine::Payload> recipe,
                      bool ran_whole) {
  if (engine_.is_traced()) read(info.allocations);
  if (!ran_whole) info.allocations.assign(info.rows.whole_bytes > 0 ? 1 : 0, info.rows.whole_bytes);
  for (const engine::NewValue& result : results) {
    if (result.overwrites < 0 && !result.born_evicted) level_ -= result.bytes;
  }
  engine_.end_call(inputs, held_inputs, info, results, std::move(recipe));
}

void Ledger::abandon_call(Values inputs) {
  pass_over();
  engine_.abandon_call(inputs);
}

void Ledger::off_the_record(c10::function_ref<void()> work) {
  report();
  const auto resume = c10::make_scope_exit([&] { pass_over(); });
  work();
}

void Ledger::keep(engine::Value& value) {
  DTR_REQUIRE(value.is_resident());
  report();
  note_given_up(value.bytes);
  engine_.keep(value);
}

void Ledger::hand_over(engine::Value& value) {
  DTR_REQUIRE(value.is_resident());
  report();
  note_given_up(value.bytes);
  engine_.hand_over(value);
}

engine::Value& Ledger::add_offloadable(Bytes bytes, std::unique_ptr<engine::Payload> slot,
                                       engine::Placement placement) {
  report();
  if (engine_.is_traced() && placement == engine::Placement::kResident) lower_level(bytes);
  return engine_.add_constant(bytes, std::move(slot), placement);
}

bool Ledger::offload(engine::Value& value) {
  const engine::Value::Handle handle = value.handle();
  if (value.is_resident()) evict(value);
  return engine_.graph().find(handle) != nullptr && value.is_live() && value.is_offloaded();
}

bool Ledger::evict(engine::Value& value) {
  report();
  return engine_.evict(value);
}

void Ledger::release(engine::Value& value) {
  if (!value.is_external()) report();
  engine_.release(value);
}

void Ledger::on_freed(Bytes bytes) {
  if (engine_.is_traced()) device_.discount(bytes);
}

// The trace shows that as having happened before the call.
void Ledger::on_inputs_dropped(Bytes bytes) {
  if (!engine_.is_traced() || !checkpoint_tensor::KernelScope::active()) return;
  device_.discount(bytes);
  lower_level(bytes);
}

void Ledger::lower_level(Bytes bytes) {
  level_ -= bytes;
  reported_ = level_;
  engine_.note_untracked({}, level_);
}

void Ledger::report() {
  if (engine_.is_traced() && !checkpoint_tensor::KernelScope::active()) synchronize();
}

void Ledger::note_backward() {
  report();
  engine_.note_backward();
}

void Ledger::note_step() {
  synchronize();
  engine_.note_step();
}

void Ledger::set_policy(std::unique_ptr<engine::AttachedPolicy> policy) {
  if (!engine_.is_traced()) synchronize();
  engine_.set_policy(std::move(policy));
  reported_ = -1;  // The new policy has not heard the level yet.
}

Bytes Ledger::synchronize() {
  const Bytes before = level_;
  read(highs_);
  if (highs_.empty() && level_ == reported_) return level_;
  for (Bytes& high : highs_) high += before;
  reported_ = level_;
  engine_.note_untracked(highs_, level_);
  return level_;
}

void Ledger::pass_over() {
  if (engine_.is_traced()) read(highs_);
}

// The engine counts these bytes as untracked by itself.
void Ledger::note_given_up(Bytes bytes) {
  level_ += bytes;
  reported_ += bytes;
}

}  // namespace dtr::runtime
