#pragma once

#include <span>

#include "engine/graph.h"
#include "engine/tiled_run.h"

namespace dtr::engine {

// What a replay does with one of the operator's outputs.
struct ReplayOutput {
  // Receives the new buffer. Null if the buffer is to be dropped.
  Value* value = nullptr;
  // For an output that overwrites an input: whether it may take that input's buffer. If not, the
  // backend writes to a copy.
  bool steals = false;
};

// The memory and the kernels behind the engine: real ones, or the simulator's.
class Backend {
 public:
  virtual ~Backend() = default;

  // Everything that counts against the limit, tracked by the engine or not.
  virtual Bytes bytes_in_use() = 0;

  // Runs `op` again, calling Engine::make_room before it allocates, and fills the outputs that are
  // not resident by then. Its inputs are resident. Anyone may use the engine meanwhile; see
  // Note [Replays in flight]. Returns false, to be called again, if that has spoiled the run.
  // Then, or if it throws, no output is filled. Stolen buffers are gone in every case.
  virtual bool replay(const Operator& op, std::span<const ReplayOutput> outputs) = 0;

  // The same, a tile at a time, from the run's sources. No output steals; see TiledRun::donor.
  virtual bool replay_by_tiles(const Operator& op, std::span<const ReplayOutput> outputs,
                               const TiledRun& run) = 0;

  // A replay needs the old contents of a live value that is being overwritten. The driver must call
  // Engine::hand_over for it at once.
  virtual void surrender(Value& /*value*/) {}

  // Whether a replay that a policy wants ahead of need can run now, with those that it needs.
  virtual bool may_rerun(const Operator& /*op*/) { return true; }

  // The last word before a live value is evicted. The engine pins a value that is refused.
  virtual bool may_evict(const Value& /*value*/) { return true; }

  virtual void free(Value& value) = 0;
  // The value has become resident, with a buffer that it did not have before.
  virtual void on_resident(Value& /*value*/) {}

  // See Note [Transfers]. Nobody else may use the engine during any of these.
  // Each returns false if the copy could not be made, and then leaves none.
  virtual bool begin_store(Value& /*value*/) { return false; }
  virtual bool end_store(Value& /*value*/) { return false; }
  // Gives the value a buffer, calling Engine::make_room first, and starts to fill it. May throw.
  virtual void begin_fetch(Value& /*value*/) {}
  // The same for a value that fits the limit and is not needed yet. False if it finds no memory.
  virtual bool try_to_begin_fetch(Value& value) {
    begin_fetch(value);
    return true;
  }
  // Throws if the bytes cannot be had as they were stored.
  virtual void end_fetch(Value& /*value*/) {}
  // Waits for a fetch whose bytes are not wanted any more.
  virtual void abandon_fetch(Value& /*value*/) {}
  virtual void discard_copy(Value& /*value*/) {}
};

}  // namespace dtr::engine
