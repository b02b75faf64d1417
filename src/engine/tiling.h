// Decides which calls and replays run a few rows at a time, and from what. See Note [Tiles].
#pragma once

#include "engine/chain_finder.h"

namespace dtr::engine {

class Tiling {
 public:
  using Values = std::span<Value* const>;

  Tiling(Context& context, Graph& graph, Residency& residency, Transfers& transfers,
         Evictor& evictor)
      : context_(context), graph_(graph), residency_(residency), transfers_(transfers),
        chains_(context, graph, residency, evictor) {}

  // For a first run. Fills in call.run if the way is kByTiles. It evicts only values that have no
  // copy, so it never waits for a disk.
  Way plan_call(Values inputs, std::string_view name, CallByRows& call);
  // The same for a replay. Null if that is better run whole.
  std::shared_ptr<TiledRun> plan_replay(const Operator& op);

  // Between these two the producers of the streamed values go on existing, even if another thread
  // keeps such a value.
  static void hold_chain(const TiledRun& run);
  void release_chain(const TiledRun& run);

  // Waits for the stores of the sources that could be the donor, as Transfers::wait_for does.
  [[nodiscard]] bool wait_for_donors(const TiledRun& run, Bytes result_bytes);
  // Call these after wait_for_donors, right before the tiles run. They may choose a donor, and
  // return false if tiles would gain nothing after all.
  bool begin_call(Values inputs, std::string_view name, CallByRows& call);
  bool begin_replay(const Operator& op, TiledRun& run);

  // For a result that has just been born evicted; see Note [Riders].
  void note_waiting(const Value& value) { waiting_.push_back(value.handle()); }
  // The sources from which an evicted value can be streamed, if that is by way of a split call.
  std::vector<Value*> find_sources_if_split(Value& value) const;

  // For tests: whatever can be tiled is.
  void set_tiles_everything(bool on) { chains_.streams_everything = on; }
  bool tiles_everything() const { return chains_.streams_everything; }
  // Whether a tensor of this size is likely to be tiled, or to have been.
  bool may_tile(Bytes bytes) const;
  bool has_tiled_in_this_step() const { return has_tiled_ || tiles_everything(); }
  void note_tiled() { has_tiled_ = true; }
  void begin_step();

 private:
  bool is_too_large(Values inputs, const RowInfo& rows) const;
  Way choose_way(Values inputs, std::string_view name, const CallByRows& call) const;
  std::shared_ptr<TiledRun> plan_with_riders(const Operator& op);
  void take_donor(TiledRun& run, Bytes bytes, Values also_locked, bool even_if_needed);
  bool gains(const TiledRun& run, const RowInfo& rows) const;

  Context& context_;
  Graph& graph_;
  Residency& residency_;
  Transfers& transfers_;
  ChainFinder chains_;
  std::vector<Value::Handle> waiting_;
  bool has_tiled_ = false;
};

}  // namespace dtr::engine
