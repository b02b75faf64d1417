// Note [Replay order]
// The missing ancestors of a value are replayed in the order of their first runs, and each dead
// intermediate goes after its last reader. That takes the memory of a forward pass that saves
// nothing. Until a replay's turn comes its inputs are only pending: they are evicted when nothing
// else is left. A replay that finds an input gone locks all of them and schedules the ancestors
// again, so every restore ends. If nothing else can be evicted, a locked input is, provided that
// all who have locked it still wait for other inputs. That happens only a few times in each
// restore.
//
// Note [Replays in flight]
// A driver lets go of its lock while a replayed kernel runs, so other threads may use the engine,
// and so may the kernel. None of them ever waits for that replay, which might be waiting for them:
//
//     y = f(x)    # Evicted. Thread A is recomputing it.
//     y.sum()     # Thread B runs f too. Whichever finishes second drops its result.
//
// Each restore has an agenda of its own, and a replay's inputs and outputs are locked while it is
// in flight. If a replay needs a value whose buffer some kernel is overwriting, the value gives
// that buffer up and is recomputed. At worst that costs a second run of an operator.
#pragma once

#include "engine/tiling.h"

namespace dtr::engine {

class Replays {
 public:
  Replays(Context& context, Graph& graph, IdleConstants& constants, Residency& residency,
          Transfers& transfers, Tiling& tiling, Agendas& agendas)
      : context_(context), graph_(graph), constants_(constants), residency_(residency),
        transfers_(transfers), tiling_(tiling), agendas_(agendas) {}

  // Locks the values, and replays and fetches until all are resident. If that throws, none is
  // locked.
  void lock_and_restore(std::span<Value* const> values);
  // Replays `op` if an output that is wanted, or that the policy retains, is missing.
  void rerun(Operator& op);
  // Counts the replays that a run by tiles has made in passing.
  void count_streamed(const TiledRun& run);

 private:
  void restore_missing(std::span<Value* const> values);
  void schedule(Agenda& agenda, Operator& op, std::uint64_t visit);
  void schedule_ancestors(Agenda& agenda, std::size_t first, std::uint64_t visit);
  void run(std::list<Agenda>::iterator agenda);
  void advance(Agenda& agenda);
  bool wait_for_buffers_to_take(const Replay& replay);
  void unschedule_next(Agenda& agenda);
  bool replay(Operator& op, TiledRun* tiles);
  std::vector<ReplayOutput> lock_outputs(const Operator& op, bool may_steal);
  void unlock_outputs(const Operator& op, std::span<const ReplayOutput> outputs);
  std::span<TiledRun::Streamed> lock_riders(TiledRun& run);
  void unlock_riders(std::span<const TiledRun::Streamed> riders, bool has_filled);
  void note_filled(Value& value);
  void give_up_buffer(Value& value);
  bool is_missed(const Value* value) const;
  void count(Operator& op, bool is_tiled);

  Context& context_;
  Graph& graph_;
  IdleConstants& constants_;
  Residency& residency_;
  Transfers& transfers_;
  Tiling& tiling_;
  Agendas& agendas_;
};

}  // namespace dtr::engine
