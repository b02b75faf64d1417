// Dynamic Tensor Rematerialization (Kirisame et al., ICLR 2021), free of any tensor library.
// A driver reports what the program does, and the engine evicts and recomputes through a Backend.
// Only one thread may be in it at a time, not counting those inside Kernels::replay and
// Carrier::wait_for. Nothing in it recurses, however long the history.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/prefetcher.h"
#include "engine/replays.h"
#include "engine/splitter.h"

namespace dtr::engine {

struct NewValue {
  Bytes bytes = 0;
  int overwrites = -1;  // An index into the call's inputs; see Result.
  std::unique_ptr<Payload> payload;
  Value* value = nullptr;  // Set by end_call.
  bool born_evicted = false;
};

class Engine;

// A policy that looks at its engine, and may act on it.
class AttachedPolicy : public Policy {
 public:
  // Called once, before all but foresee. The engine may hold values already.
  void attach(Engine& engine) { engine_ = &engine; }

 protected:
  Engine& engine() const { return *engine_; }

 private:
  Engine* engine_ = nullptr;
};

// Takes the program's events, passes each to the parts that it concerns, and reports it as a trace.
class Engine {
 public:
  using Values = std::span<Value* const>;

  explicit Engine(std::unique_ptr<AttachedPolicy> policy) { set_policy(std::move(policy)); }

  // Comes before any event. It is apart from the constructor, as a backend needs the engine too.
  void connect(const Backend& backend) { static_cast<Backend&>(context_) = backend; }
  void set_limit(Bytes limit) { context_.limit = limit; }
  // Values that are stored can be fetched whatever the link.
  void set_link(const Link& link);
  // May be called at any time, with values alive.
  void set_policy(std::unique_ptr<AttachedPolicy> policy);
  // A new observer first hears of each live value as a constant. Null removes it.
  void set_observer(Observer* observer);

  // Makes the inputs resident and locks them until end_call or abandon_call. Calls of several
  // threads may be open at once. If a replay throws, nothing stays locked and no value is lost.
  // `name` is the operator's, or kUnforeseen. An empty one means a hand-over: planned work runs
  // before it, but no constant is fetched by the order of reads.
  //
  // For a call that can run `by_rows`, it chooses the way. Unless that is kWhole, inputs may stay
  // evicted. For kByTiles the sources are resident and locked too, until end_tiles.
  void begin_call(Values inputs, std::string_view name, CallByRows* by_rows = nullptr);
  // Comes right before the tiles run, and may choose a donor, or kWhole after all.
  void begin_tiles(Values inputs, std::string_view name, CallByRows& call);
  // Comes before end_call or abandon_call, and does nothing unless the call was to run by tiles.
  void end_tiles(CallByRows& call, bool has_run);
  // Says that an open call's kernel is about to write this input. That holds until the value is
  // overwritten by end_call, handed over or kept. An offloadable constant stays the same value.
  // REQUIRES: it is live, locked and resident.
  void begin_overwrite(Value& value);
  // Records the call, if it has results, as reading `inputs` and then `externals`. The results
  // are live, and resident unless born evicted. REQUIRES: an overwritten input has a producer.
  void end_call(Values inputs, Values externals, const CallInfo& info, std::span<NewValue> results,
                std::unique_ptr<Payload> payload);
  void abandon_call(Values inputs) { residency_.unlock(inputs); }

  Value& add_constant(Bytes bytes, std::unique_ptr<Payload> payload,
                      Placement placement = Placement::kFixed);
  Value& add_external(std::unique_ptr<Payload> payload);
  // Frees the buffer at once, unless the value is a constant that an operator still reads, or the
  // policy retains it for a replay to come. Then it stays evictable.
  void release(Value& value);
  // Makes the value resident until it is released. Its history stays.
  void anchor(Value& value);
  // Makes the value resident, then external: its history is dropped, and the driver holds the
  // buffer for as long as the value exists. It stays live until it is released.
  // REQUIRES for this and the next: it is live, and resident already if others use the engine.
  void keep(Value& value);
  // The same for a value that only history reads. A trace shows that as a rise in untracked memory.
  // REQUIRES: it is dead, locked and resident.
  void keep_dead(Value& value);
  // Makes the value resident, gives its buffer to the driver to change, and releases it. The old
  // contents stay recomputable. REQUIRES: value.producer.
  void hand_over(Value& value);
  // Returns whether the value is now evicted.
  bool evict(Value& value);
  // Makes the value resident without reporting an event. The next allocation may evict it.
  void restore(Value& value);
  // The same before a hand-over, for which a plan has replays as it has for a call.
  void restore_as_planned(Value& value);

  // These only inform the policy and the observer.
  void note_untracked(std::span<const Bytes> peaks, Bytes level);
  void note_backward();
  void note_step();

  // For policies: as Replays::rerun. Returns false if an event or a change of policy came during
  // the replay. The calling policy must then return at once, as its pointers to values may be
  // stale.
  [[nodiscard]] bool rerun(Operator& op);
  void add_search_time(Nanos time) { context_.counters.search_time += time; }
  void count_planned_step() { ++context_.counters.planned_steps; }

  // The parts, for what is no event of the program's.
  const Context& context() const { return context_; }
  const Graph& graph() const { return graph_; }
  const IdleConstants& idle_constants() const { return constants_; }
  const Residency& residency() const { return residency_; }
  Residency& residency() { return residency_; }
  Transfers& transfers() { return transfers_; }
  Evictor& evictor() { return evictor_; }
  Prefetcher& prefetcher() { return prefetcher_; }
  Splitter& splitter() { return splitter_; }
  const Tiling& tiling() const { return tiling_; }
  Tiling& tiling() { return tiling_; }

  Bytes limit() const { return context_.limit; }
  const Link& link() const { return context_.link; }
  const Counters& counters() const { return context_.counters; }
  Values values() const { return graph_.values(); }
  Bytes resident_bytes() const { return residency_.resident_bytes(); }
  // As last noted, plus what was kept or handed over since.
  Bytes untracked_bytes() const { return untracked_bytes_; }
  // If not, a CallInfo needs only its name and cost.
  bool is_traced() const { return observer_ != nullptr || policy_->reads_trace(); }

 private:
  void work_ahead(Values inputs, std::string_view name);
  Value& add_value(ValueState state, Bytes bytes, std::unique_ptr<Payload> payload);
  void add_results(Operator& op, std::span<NewValue> results);
  void emit(Event::Kind kind, ValueId value = 0, Bytes bytes = 0);

  std::unique_ptr<AttachedPolicy> policy_;
  std::vector<std::unique_ptr<AttachedPolicy>> retired_policies_;  // A thread may be in them yet.
  Context context_;
  Graph graph_;
  Agendas agendas_;
  IdleConstants constants_{context_};
  Residency residency_{context_, graph_, constants_};
  Transfers transfers_{context_, graph_, constants_, residency_};
  Evictor evictor_{context_, constants_, residency_, transfers_, agendas_};
  Prefetcher prefetcher_{context_, graph_, constants_, residency_, transfers_, evictor_};
  Tiling tiling_{context_, graph_, residency_, transfers_, evictor_};
  Splitter splitter_;
  Replays replays_{context_, graph_, constants_, residency_, transfers_, tiling_, agendas_};

  Observer* observer_ = nullptr;
  Bytes untracked_bytes_ = 0;
  std::uint64_t changes_ = 0;  // Counts events and changes of policy.
  bool is_working_ahead_ = false;
  Event event_;  // Reused, so that reporting allocates nothing.
};

}  // namespace dtr::engine
