// The history that makes recomputation possible. Only the engine changes it.
//
// A value exists while it is live, in use by a call or read by an operator. An operator exists
// while one of its results does.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>

#include "engine/short_vector.h"
#include "engine/trace.h"

namespace dtr::engine {

struct Operator;

// What a driver attaches to a value or an operator: a buffer, or the arguments of a call.
struct Payload {
  virtual ~Payload() = default;
};

// One version of one storage.
struct Value {
  struct Use {
    Operator* op;
    std::size_t input;
  };
  static constexpr std::size_t kNowhere = static_cast<std::size_t>(-1);

  ValueId id = 0;
  Bytes bytes = 0;
  Operator* producer = nullptr;  // Null for a constant, which is resident unless it is stored.
  ShortVector<Use, 2> consumers;
  Nanos last_use = 0;
  int locks = 0;
  int pending = 0;        // Reads by replays that are scheduled and have not begun.
  int demand = 0;         // Reads by operators that have a wanted output.
  int waiting_calls = 0;  // Calls that will lock it once the policy's replays have run.
  bool resident = false;
  bool live = false;  // The program still holds it.
  bool pinned = false;
  // A running kernel writes its buffer, so no replay may read it; see Note [Replays in flight].
  bool being_overwritten = false;
  // A constant of no bytes that stands for memory which the driver holds, such as a weight. Traces
  // omit it, so no decision may depend on it.
  bool external = false;
  // It needs a replay, and is either live or needed to recompute a value that is.
  bool wanted = false;
  bool born_evicted = false;  // See Note [Tiles].

  // See Note [Transfers].
  bool offloadable = false;   // A constant that may be stored and evicted.
  bool stored = false;        // A copy of it is off the device, or on its way there.
  bool is_candidate = false;  // Among the offloadable values that could go now.
  bool was_written = false;   // By the open call, if it is offloadable.
  enum class Transfer : std::uint8_t { kNone, kStore, kFetch } transfer = Transfer::kNone;
  Nanos transfer_end = 0;
  std::uint64_t last_run = 0;         // The number of the run that last used an offloadable value.
  std::uint64_t rank = 0;             // Of a candidate: the higher, the later it is needed.
  std::optional<Nanos> replays_wait;  // For its fetch, if only replays have read it since.
  // Unique among the values that exist, and reused: an index for a policy's own tables.
  std::uint32_t slot = 0;
  std::size_t pool_index = kNowhere;  // Its place among the evictable values.
  std::size_t index = 0;              // Its place among all values.
  std::unique_ptr<Payload> payload;

  bool needs_replay() const { return !resident && !stored; }
};

struct Operator {
  struct Input {
    Value* value;
    std::size_t use;  // Its place in value->consumers.
  };
  struct Output {
    Value* value;  // Null once that value is gone or has become a constant.
    Bytes bytes;
    int overwrites;
  };

  std::string_view name;
  Nanos cost = 0;
  ShortVector<Input, 3> inputs;
  ShortVector<Output, 1> outputs;
  std::uint64_t id = 0;  // Grows with the order of first runs.
  int pending_replays = 0;
  int wanted_outputs = 0;
  int replays = 0;  // So far.
  RowInfo rows;
  bool has_run = true;  // If not, its cost has been counted, and its first replay adds none.
  mutable std::uint64_t visit = 0;  // See Engine::new_visit.
  std::unique_ptr<Payload> payload;
};

}  // namespace dtr::engine
