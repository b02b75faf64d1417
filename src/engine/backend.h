// What the engine asks of its driver: of a real device, or of the simulator.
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

class Memory {
 public:
  virtual ~Memory() = default;

  // Everything that counts against the limit, tracked by the engine or not.
  virtual Bytes bytes_in_use() = 0;
  // The last word before a live value is evicted. The engine anchors a value that is refused.
  virtual bool may_evict(const Value& /*value*/) { return true; }
  virtual void free(Value& value) = 0;
  // The value has a buffer that it did not have before.
  virtual void on_new_buffer(Value& /*value*/) {}
};

class Kernels {
 public:
  virtual ~Kernels() = default;

  // Runs `op` again, calling Evictor::make_room before it allocates, and fills the outputs that are
  // not resident by then. Anyone may use the engine meanwhile; see Note [Replays in flight].
  // Returns false, to be called again, if that has spoiled the run. Then, or if it throws, no
  // output is filled. Stolen and donated buffers are gone in every case.
  //
  // If `tiles` is null, the inputs are resident. If not, its sources are, and no output steals.
  // The values of its riders are then filled as outputs are.
  virtual bool replay(const Operator& op, std::span<const ReplayOutput> outputs,
                      const TiledRun* tiles) = 0;
  // Whether a replay that a policy wants ahead of need can run now, with those that it needs.
  virtual bool may_rerun(const Operator& /*op*/) { return true; }
  // A replay needs the old contents of a live value that is being overwritten. The driver must call
  // Engine::hand_over for it at once.
  virtual void surrender(Value& /*value*/) {}
};

// Takes values off the device and back; see Note [Transfers].
class Carrier {
 public:
  virtual ~Carrier() = default;

  // Each returns false if the copy could not be made, and then leaves none.
  virtual bool begin_store(Value& value) = 0;
  virtual bool end_store(Value& value) = 0;
  // Gives the value a buffer, calling Evictor::make_room first, and starts to fill it. Returns
  // false if the value is not offloaded any more by then. A lack of memory throws, unless the fetch
  // `is_ahead` of need: then that too returns false.
  virtual bool begin_fetch(Value& value, bool is_ahead) = 0;
  // Throws if the bytes cannot be had as they were stored.
  virtual void end_fetch(Value& value) = 0;
  // Waits until the value's transfer can be ended at once. Returns false if others have used the
  // engine meanwhile; see Note [Waiting for a disk].
  virtual bool wait_for(const Value& /*value*/) { return true; }
  virtual void discard_copy(Value& /*value*/) {}
};

struct Backend {
  Memory* memory = nullptr;
  Kernels* kernels = nullptr;
  Carrier* carrier = nullptr;
};

}  // namespace dtr::engine
