// What a program does, as the engine sees it. A trace holds no eviction and no recomputation, so
// it is the same at every budget. Logs store it, and the planner and the simulator replay it.
#pragma once

#include <string_view>
#include <vector>

#include "engine/types.h"

namespace dtr::engine {

struct Result {
  ValueId id = 0;
  Bytes bytes = 0;
  // The input whose buffer this result takes over without a copy, or -1. That input is released by
  // the call itself.
  int overwrites = -1;
};

// For a call that can run a few rows at a time; see Note [Tiles]. All 0 for any other.
struct RowInfo {
  Bytes scratch_bytes = 0;  // For the tiles of a run that it takes part in.
  Bytes result_bytes = 0;   // Of its first result, if that has whole rows and is not plain already.
  Bytes whole_bytes = 0;    // What it allocates when it runs whole.
  // What tiles allocate for a call that has no such result: a narrower one, and sums.
  Bytes narrow_bytes = 0;
  // For a split call, the rows in each of its blocks; see Note [Split calls]. Else 0.
  std::int32_t block_rows = 0;
  std::int16_t whole_input = -1;  // The one that each tile reads all of, such as a weight.
  bool may_be_born_evicted = false;
  bool waits = false;  // See Note [Riders].

  explicit operator bool() const { return scratch_bytes > 0; }
  bool is_split() const { return block_rows > 0; }
};

// For a call whose tiles may round otherwise than a whole run. All 0 for any other.
struct SplitInfo {
  Bytes wide_bytes = 0;        // Of the largest tensor that tiles could spare.
  Bytes plain_bytes = 0;       // What plain PyTorch is about to allocate, at least.
  Bytes row_bytes = 0;         // Of its widest row, in float32.
  std::int64_t most_rows = 0;  // That a block needs to keep the device busy.
  Bytes weight_bytes = 0;      // Of a product's right factor in float32, as its gradient will be.
  Bytes model_bytes = 0;       // Of the weights and optimizer state that cannot leave the device.
  Bytes trained_bytes = 0;     // Of those weights that get gradients.
  RowInfo rows;                // As it will be if it is split. The Splitter adds the blocks' size.

  explicit operator bool() const { return wide_bytes > 0; }
};

// What is known of a call besides its inputs and results.
struct CallInfo {
  // Points to storage that outlives the engine; see intern().
  std::string_view name;
  // Equal for calls of one operator on the same shapes and types.
  std::uint64_t signature = 0;
  Nanos cost = 0;
  // Each new high of the bytes that the call had allocated, results and workspace together, in
  // rising order. Empty means that it allocated just its tracked results, all at once.
  std::vector<Bytes> allocations;
  // What a replay allocates first: copies of the untracked tensors that the operator writes.
  Bytes replay_scratch = 0;
  // For readers of a log; the engine ignores the next three.
  Bytes untracked_results = 0;
  std::vector<int> constant_positions;
  std::string_view module;  // Lasts as `name` does.
  RowInfo rows;
  SplitInfo split;  // For readers of a log too.
};

// As the name of a call that is about to begin: nothing may be replayed or fetched ahead of it.
inline constexpr std::string_view kUnforeseen = "?";

// Where a constant is when it appears. All but the first kind are offloadable.
enum class Placement : std::uint8_t { kFixed, kResident, kResidentAndStored, kOffloaded };

struct Event {
  enum class Kind : std::uint8_t {
    kCall,       // `call`, `inputs`, `results`. Without results it only reads its inputs.
    kConstant,   // `value` of `bytes` appears, with a `placement`. It cannot be recomputed.
    kRelease,    // The program drops `value`.
    kAnchor,     // `value` becomes resident and stays so until it is released.
    kKeep,       // Engine::keep(value). Its bytes become untracked; the id does not appear again.
    kHandOver,   // Engine::hand_over(value). Likewise.
    kEvict,      // The program asks to evict `value`.
    kUntracked,  // Memory outside the engine rose through `peaks`, and now stands at `bytes`.
    kBackward,   // A backward pass begins.
    kStep,       // A training step begins.
  };

  Kind kind = Kind::kCall;
  ValueId value = 0;
  Bytes bytes = 0;
  std::vector<Bytes> peaks;
  CallInfo call;
  std::vector<ValueId> inputs;
  std::vector<Result> results;
  std::vector<ValueId> written;  // The offloadable constants among `inputs` that the call changes.
  Placement placement = Placement::kFixed;
};

// A trace that wants its last live values resident ends with a kAnchor for each.
using Trace = std::vector<Event>;

class Observer {
 public:
  virtual ~Observer() = default;
  // Called after the event took effect. The reference is valid only during the call.
  virtual void on_event(const Event& event) = 0;
};

// Returns a copy of `name` that lives as long as the process. Thread-safe.
std::string_view intern(std::string_view name);

}  // namespace dtr::engine
