// Dynamic Tensor Rematerialization (Kirisame et al., ICLR 2021), free of any tensor library.
// A driver reports what the program does, and the engine evicts and recomputes through a Backend.
// Only one thread may be in it at a time, not counting those inside Backend::replay. Nothing in it
// recurses, however long the history.
#pragma once

#include <list>
#include <memory>
#include <span>
#include <vector>

#include <map>
#include "engine/arena.h"
#include "engine/backend.h"
#include "engine/graph.h"
#include "engine/policy.h"
#include "engine/read_order.h"
#include "engine/trace.h"

namespace dtr::engine {

struct Counters {
  std::int64_t evictions = 0;
  std::int64_t recomputed_ops = 0;
  std::int64_t planned_steps = 0;  // That followed a plan to its end.
  Nanos base_cost = 0;
  Nanos recompute_cost = 0;
  Nanos search_time = 0;  // Wall-clock time spent choosing victims and planning.
  std::int64_t fetches = 0;
  std::int64_t tiled_ops = 0;  // First runs and replays.
  Bytes offloaded_bytes = 0;
  Nanos transfer_wait = 0;  // As the link models it.
  // The part of that which was for values that only replays read before they left again. It is a
  // cost of recomputation, where the rest is one of the step itself.
  Nanos needless_wait = 0;

  Nanos lost_time() const { return recompute_cost + transfer_wait; }
};

struct NewValue {
  Bytes bytes = 0;
  int overwrites = -1;  // An index into the call's inputs; see Result.
  std::unique_ptr<Payload> payload;
  Value* value = nullptr;  // Set by end_call.
  bool born_evicted = false;
};

class Engine {
 public:
  Engine(Backend& backend, std::unique_ptr<Policy> policy);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  void set_limit(Bytes limit) { limit_ = limit; }
  // Values that are stored can be fetched whatever the link.
  void set_link(const Link& link);
  // May be called at any time, with values alive.
  void set_policy(std::unique_ptr<Policy> policy);
  // A new observer first hears of each live value as a constant. Null removes it.
  void set_observer(Observer* observer);

  // Makes the inputs resident and locks them until end_call or abandon_call. Calls of several
  // threads may be open at once. If a replay throws, nothing stays locked and no value is lost.
  // `name` is the operator's, or kUnforeseen, or empty for a hand-over, which only a plan prepares.
  void begin_call(std::span<Value* const> inputs, std::string_view name);
  // The same for a call that can run by rows, whose way it chooses. Unless that is kWhole, inputs
  // may stay evicted. For kByTiles the sources are resident and locked too, until end_tiles.
  void begin_call(std::span<Value* const> inputs, std::string_view name, CallByRows& call);
  // Comes right before the tiles run, and may choose a donor.
  void begin_tiles(std::span<Value* const> inputs, std::string_view name, CallByRows& call);
  // Comes before end_call or abandon_call, and does nothing unless the call was to run by tiles.
  void end_tiles(CallByRows& call, bool has_run);
  // For tests: whatever can be tiled is.
  void set_tiles_everything(bool on) { tiles_everything_ = on; }
  bool tiles_everything() const { return tiles_everything_; }
  bool has_tiled_in_this_step() const { return has_tiled_ || tiles_everything_; }
  // Records the call, if it has results, as reading `inputs` and then `externals`. The results
  // are live, and resident unless born evicted. REQUIRES: an input that is overwritten has a
  // producer.
  void end_call(std::span<Value* const> inputs, std::span<Value* const> externals,
                const CallInfo& info, std::span<NewValue> results,
                std::unique_ptr<Payload> payload);
  void abandon_call(std::span<Value* const> inputs);
  // Says that an open call's kernel is about to write this input. That holds until the value is
  // overwritten by end_call, handed over or kept. An offloadable constant stays the same value.
  // REQUIRES: it is live, locked and resident.
  void begin_overwrite(Value& value);

  // Evicts until `bytes` more fit under the limit. False if nothing is left to evict before that.
  [[nodiscard]] bool make_room(Bytes bytes);
  // Evicts the policy's next victim whatever the limit. False if there is none.
  bool evict_one();
  // Evicts this value, which is in the way of an allocation. Returns whether it is now evicted.
  bool evict_for_its_place(Value& value);
  // Whether the backend may give the value another buffer, once its transfer has been awaited.
  bool can_move(const Value& value) const;
  void await_store(Value& value);
  // If the fetch has failed, the value is offloaded again, and the error recurs when it is needed.
  void await_fetch(Value& value);
  bool can_evict(const Value& value) const;
  bool is_planned_to_stay(const Value& value) const { return policy_->keeps(value); }
  // Whether evicting it now costs nothing that the policy does not mean to pay.
  bool is_spare(const Value& value) const { return value.pending == 0 && policy_->spares(value); }

  Value& add_constant(Bytes bytes, std::unique_ptr<Payload> payload,
                      Placement placement = Placement::kFixed);
  Value& add_external(std::unique_ptr<Payload> payload);
  // Frees the buffer at once, unless the value is a constant that an operator still reads, or the
  // policy holds it for a replay to come. Then it stays evictable.
  void release(Value& value);
  void pin(Value& value);
  // Makes the value resident, then external: its history is dropped, and the driver holds the
  // buffer for as long as the value exists. It stays live until it is released.
  // REQUIRES for both: the value is live, and resident already if other threads use the engine.
  void keep(Value& value);
  // Makes the value resident, gives its buffer to the driver to change, and releases it. The old
  // contents stay recomputable. REQUIRES: value.producer.
  void hand_over(Value& value);
  // Returns whether the value is now evicted.
  bool evict(Value& value);
  // Makes the value resident without reporting an event. The next allocation may evict it.
  void restore(Value& value);
  // The same before a hand-over, for which a plan has replays as it has for a call.
  void restore_as_planned(Value& value);

  // Keeps a resident value so until unlock, as a call does for its inputs.
  void lock(Value& value);
  void unlock(Value& value);

  // These only inform the policy and the observer.
  void note_untracked(std::span<const Bytes> peaks, Bytes level);
  void note_backward();
  void note_step();

  // For policies. Replays `op` now if an output that is live or that the policy keeps is missing.
  // False if anything else happened meanwhile. The policy may even have been replaced then, and
  // must return without a look at the values that it remembers.
  [[nodiscard]] bool rerun(Operator& op);
  // Each starts a transfer, if the value needs one and there is room for it. The second is false if
  // the value still needs one.
  void store(Value& value);
  bool prefetch(Value& value);
  bool is_being_stored(const Value& value) const {
    return value.transfer == Value::Transfer::kStore && value.transfer_end > now();
  }
  static bool is_arriving(const Value& value) { return value.transfer == Value::Transfer::kFetch; }
  bool is_in_transit(const Value& value) const {
    return value.transfer != Value::Transfer::kNone && value.transfer_end > now();
  }
  // What evicting the value by offloading adds, with no transfer hidden. Infinite if it cannot be.
  double cost_of_offloading(const Value& value) const;
  // What fetching its offloadable inputs may add to a replay, in steps that have no room for all.
  Nanos fetches_to_replay(const Operator& op) const;
  // Frees the value if it is dead and nothing needs it any more.
  void settle(Value& value);
  void add_search_time(Nanos time) { counters_.search_time += time; }
  void count_planned_step() { ++counters_.planned_steps; }
  // A number that no Operator::visit holds yet, to mark the operators that one walk has seen.
  std::uint64_t new_visit() { return ++visits_; }

  // If not, a CallInfo needs only its name and cost.
  bool is_traced() const { return observer_ != nullptr || policy_->reads_trace(); }
  Bytes limit() const { return limit_; }
  // All values and operators made from now on have at least this id.
  std::uint64_t next_id() const { return next_id_; }
  // The sum of the costs of all runs, replays and waits for transfers so far.
  Nanos now() const { return counters_.base_cost + counters_.lost_time(); }
  // Its capacity falls to what it holds when a store fails.
  const Link& link() const { return link_; }
  Bytes stored_bytes() const { return stored_bytes_; }
  // Of the constants that are offloadable, live and resident or not.
  Bytes offloadable_bytes() const { return offloadable_bytes_; }
  const Counters& counters() const { return counters_; }
  // With the buffers that are being fetched into.
  Bytes resident_bytes() const { return resident_bytes_; }
  // As last noted, plus what was kept or handed over since.
  Bytes untracked_bytes() const { return untracked_bytes_; }
  // Of the live values that have a producer, resident or not.
  Bytes recomputable_bytes() const { return recomputable_bytes_; }
  std::size_t operator_count() const { return operator_count_; }
  std::span<Value* const> values() const { return values_; }
  // The value that has this Value::slot now, or null.
  Value* value_in_slot(std::uint32_t slot) const {
    return slot < slots_.size() ? slots_[slot] : nullptr;
  }
  // Of the values for which can_evict holds, and of the fetches that could be given up.
  Bytes evictable_bytes() const;
  std::span<Value* const> evictable() const { return pool_; }
  std::vector<Value*> evictable_constants() const;

 private:
  // engine.cpp: the graph.
  Value& add_value(Bytes bytes, std::unique_ptr<Payload> payload);
  void add_operator(std::span<Value* const> inputs, std::span<Value* const> externals,
                    const CallInfo& info, std::span<NewValue> results,
                    std::unique_ptr<Payload> payload);
  void mark_dead(Value& value);
  void detach_from_producer(Value& value);
  void collect(Value& value);
  void collect(Operator& op);
  void drain_garbage();
  void emit(Event::Kind kind, ValueId value = 0, Bytes bytes = 0);

  // residency.cpp: locks, eviction, and what is wanted back.
  void set_resident(Value& value, bool resident);
  void update_pool(Value& value);
  void free(Value& value);
  void free_dead(Value& value);
  Value* choose_victim();
  bool try_evict(Value& value);
  void update_wanted(Value& value);

  // transfers.cpp
  bool has_room_to_store(const Value& value) const;
  static bool is_away(const Value& value) {
    return value.stored && !value.resident && value.transfer == Value::Transfer::kNone;
  }
  Value& weigh_offloading(Value& victim);
  void note_fetch_begun(Value& value);
  void end_fetch(Value& value);
  void fetch_all(std::span<Value* const> values);
  void cancel_fetch(Value& value);
  bool cancel_a_fetch(bool even_if_planned);
  void await_transfer(Value& value);
  void forget_copy(Value& value);
  void discard_copy(Value& value);
  void stop_being_offloadable(Value& value);

  // constants.cpp
  // What a constant is to make way for: a fetch ahead, or a request that other values could serve
  // too, or one that they cannot.
  enum class Urgency : std::uint8_t { kAhead, kForRoom, kLastResort };
  static constexpr int kStepsToSettle = 2;
  bool are_constants_leaving() const { return steps_since_a_constant_left_ < kStepsToSettle; }
  void update_candidates(Value& value);
  void file_candidate(Value& value);
  void refile_candidates();
  bool is_read_soon(const Value& value) const;
  Value* choose_constant(Urgency urgency);
  void transfer_ahead();
  void store_ahead();
  Value* find(const ReadOrder::Read& read) const;

  // tiles.cpp
  bool fits(Bytes bytes) const;
  bool could_fit(Bytes bytes) const;
  bool takes_part_of_the_room(Bytes bytes, Bytes parts) const;
  bool is_worth_streaming(const Value& value) const;
  bool is_too_large(std::span<Value* const> inputs, const RowInfo& rows);
  Way choose_way(std::span<Value* const> inputs, std::string_view name, const CallByRows& call);
  TiledRun find_chain(std::span<Value* const> inputs, const RowInfo& rows, const Value* whole);
  TiledRun find_chain_that_fits(std::span<Value* const> inputs, const RowInfo& rows,
                                const Value* whole);
  std::shared_ptr<TiledRun> plan_tiled_replay(const Operator& op);
  void hold_chain(const TiledRun& run);
  void release_chain(const TiledRun& run);
  Value* find_donor(const TiledRun& run, Bytes bytes, std::span<Value* const> also_locked,
                    bool even_if_needed) const;
  void take_buffer_of(Value& donor, TiledRun& run);
  bool replay_by_tiles(Operator& op, TiledRun& run);
  void count_streamed(const TiledRun& run);

  // replay.cpp
  struct Replay {
    Operator* op;
    bool locked;                      // Whether its inputs are locked. Until then they are pending.
    std::shared_ptr<TiledRun> tiles;  // If it runs by tiles. Their sources are then its inputs.

    template <typename Visit>
    void for_each_input(Visit visit) const {
      if (tiles) {
        for (Value* source : tiles->sources) visit(*source);
      } else {
        for (const Operator::Input& input : op->inputs) visit(*input.value);
      }
    }
  };
  using Agenda = std::vector<Replay>;  // The replays of one restore, with the next at the back.
  void work_ahead(std::span<Value* const> inputs, std::string_view name);
  void lock_and_restore(std::span<Value* const> values);
  void restore_missing(std::span<Value* const> values);
  bool evict_waiting_input();
  void push_replay(Agenda& agenda, Operator& op);
  void schedule_ancestors(Agenda& agenda, std::size_t first);
  void run_replays(std::list<Agenda>::iterator agenda);
  void advance(Agenda& agenda);
  void give_up_buffer(Value& value);
  void pop_replay(Agenda& agenda);
  bool is_missed(const Value* value) const;
  bool replay(Operator& op);
  std::vector<ReplayOutput> lock_missed_outputs(const Operator& op);
  void count_replay(Operator& op);
  void fill_outputs(std::span<const ReplayOutput> outputs);
  void unlock_outputs(std::span<const ReplayOutput> outputs);
  void expose_pending();

  Backend& backend_;
  std::unique_ptr<Policy> policy_;
  std::vector<std::unique_ptr<Policy>> retired_policies_;  // A replay may yet return to them.
  Observer* observer_ = nullptr;
  Bytes limit_ = kNoLimit;
  Counters counters_;
  Bytes resident_bytes_ = 0;
  Bytes recomputable_bytes_ = 0;
  Bytes untracked_bytes_ = 0;
  ValueId next_id_ = 1;
  std::size_t operator_count_ = 0;
  std::vector<Value*> values_;  // Owns the values, and through them the operators.
  std::vector<Value*> pool_;
  Bytes pool_bytes_ = 0;
  std::vector<Value*> slots_;
  std::vector<std::uint32_t> free_slots_;
  std::vector<Value*> changed_;  // Scratch for update_wanted.
  std::list<Agenda> agendas_;
  std::list<std::span<Value* const>> waiting_inputs_;  // Of the calls that are restoring some.
  static constexpr int kMostYields = 16;               // See Note [Replay order].
  int yields_left_ = 0;
  std::size_t scheduled_replays_ = 0;  // On all agendas.
  std::uint64_t changes_ = 0;          // Counts events and changes of policy.
  bool pending_exposed_ = false;       // Whether pending values are evictable too.
  std::uint64_t visits_ = 0;
  bool tiles_everything_ = false;
  bool has_tiled_ = false;  // In this step.
  Link link_;
  Lane outward_;
  Lane inward_;
  Bytes stored_bytes_ = 0;
  Bytes offloadable_bytes_ = 0;
  Bytes candidate_bytes_ = 0;
  std::uint64_t runs_ = 0;  // First runs and replays, under this policy.
  std::map<std::pair<std::uint64_t, ValueId>, Value*> candidates_;  // By Value::rank.
  ReadOrder reads_;
  ReadOrder::Position horizon_ = 0;        // The reads before it are to find their values resident.
  ReadOrder::Position fetched_until_ = 0;  // Those before it have been seen to.
  std::vector<ReadOrder::Read> unstored_;  // New candidates that have no copy.
  int steps_since_a_constant_left_ = kStepsToSettle;
  std::vector<Value*> arriving_;  // Being fetched, in order.
  std::vector<Operator*> garbage_;
  Arena<Value> value_arena_;
  Arena<Operator> operator_arena_;
  Event event_;  // Reused, so that reporting allocates nothing.
};

}  // namespace dtr::engine
