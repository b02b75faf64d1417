// Note [The ledger]
// A simulation evicts what the run evicted only if the trace shows every allocation. So before each
// event, the ledger reads the device's count and tells the engine how the untracked memory has
// moved. It leaves out what replays allocate, as a simulation makes its own replays:
//
//     noise = torch.randn(n)   # No call that we see. Reported as untracked, before the next event.
//     y = x + noise            # x is recomputed first. That is passed over.
//
// Every event that a trace shows therefore reaches the engine through this class.
#pragma once

#include <c10/util/FunctionRef.h>

#include <vector>

#include "device/device.h"
#include "engine/engine.h"

namespace dtr::runtime {

using engine::Bytes;

// Engine has the members' contracts. Those that may replay or evict may free the lock meanwhile.
class Ledger {
 public:
  using Values = std::span<engine::Value* const>;

  Ledger(engine::Engine& engine, device::Device& device) : engine_(engine), device_(device) {}

  // `by_rows` may be null.
  void begin_call(Values inputs, std::string_view name, engine::CallByRows* by_rows);
  // Fills in info.allocations, with what a whole run would allocate unless it `ran_whole`.
  void end_call(Values inputs, Values held_inputs, engine::CallInfo& info,
                std::span<engine::NewValue> results, std::unique_ptr<engine::Payload> recipe,
                bool ran_whole);
  void abandon_call(Values inputs);

  // Runs `work`, whose allocations are no part of the trace: it recomputes or moves values.
  void off_the_record(c10::function_ref<void()> work);
  // REQUIRES for both: the value is resident.
  void keep(engine::Value& value);
  void hand_over(engine::Value& value);
  // The bytes of a resident one exist already, and have been untracked so far.
  engine::Value& add_offloadable(Bytes bytes, std::unique_ptr<engine::Payload> slot,
                                 engine::Placement placement);
  // Evicts a constant, unless it is away already. Returns whether nothing but its copy is left.
  bool offload(engine::Value& value);
  bool evict(engine::Value& value);
  void release(engine::Value& value);
  // The engine has freed these bytes.
  void on_freed(Bytes bytes);
  // Held inputs of these bytes are about to be freed, perhaps in the middle of a kernel.
  void on_inputs_dropped(Bytes bytes);

  bool is_traced() const { return engine_.is_traced(); }
  void note_backward();
  void note_step();
  void set_policy(std::unique_ptr<engine::AttachedPolicy> policy);
  // Brings the engine up to date even if nothing reads the trace, as something is about to. Returns
  // the untracked bytes.
  Bytes synchronize();
  // Brings the trace up to date, if there is one. What a kernel allocates is left for its call.
  void report();

 private:
  void read(std::vector<Bytes>& highs) { level_ = device_.read(highs) - engine_.resident_bytes(); }
  void pass_over();
  void note_given_up(Bytes bytes);
  void lower_level(Bytes bytes);

  engine::Engine& engine_;
  device::Device& device_;
  Bytes level_ = 0;     // The untracked bytes, as of the last reading.
  Bytes reported_ = 0;  // What the engine takes them to be.
  std::vector<Bytes> highs_;
};

}  // namespace dtr::runtime
