#pragma once

#include <span>

#include "engine/graph.h"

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

  // Runs `op` again, calling Engine::make_room before it allocates. Its inputs are resident.
  // If it throws, no output is filled and stolen buffers are freed.
  virtual void replay(const Operator& op, std::span<const ReplayOutput> outputs) = 0;

  // The last word before a live value is evicted. The engine pins a value that is refused.
  virtual bool may_evict(const Value& /*value*/) { return true; }

  virtual void free(Value& value) = 0;
};

}  // namespace dtr::engine
