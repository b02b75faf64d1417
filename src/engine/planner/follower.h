// Carries out a plan in an engine.
//
// The plan's replays run when they are due, but what it drops is only offered for eviction. So a
// plan never evicts without need, and whatever it leaves missing the engine restores as usual.
#pragma once

#include <vector>

#include "engine/engine.h"
#include "engine/planner/planner.h"
#include "engine/policies/slot_table.h"

namespace dtr::engine::planner {

class Follower {
 public:
  // Comes before the step's first moment. The step and the plan must last until stop().
  // REQUIRES: it is not following another.
  void start(Engine& engine, const Step& step, const Plan& plan);
  void stop();
  bool following() const { return plan_ != nullptr; }

  // Begins the transfers and runs the replays before the next moment, if that has this signature.
  void prepare(std::uint64_t signature, bool with_replays);
  // Of the next moment. Empty unless that has this signature.
  std::optional<Way> way(std::uint64_t signature) const;
  // A moment is over. Stops unless `hash`, of the step so far, is as planned.
  void advance(std::uint64_t hash);

  // Null if the plan has nothing to offer.
  Value* victim();
  bool keeps(const Value& value) const;
  bool has_dropped(const Value& value) const;

  void on_created(Value& value);
  void on_destroyed(const Value& value);
  void on_evictable(const Value& value);

 private:
  struct Tracked {
    Value* value = nullptr;
    bool held = false;
  };
  struct Number {
    Index item = kNone;
  };

  Index item_of(const Value& value) const;
  std::span<const Index> dropped() const;
  void track_offloadables();
  void queue_transfers();
  void begin_transfers();
  void begin_run();
  void end_run();

  Engine* engine_ = nullptr;
  const Step* step_ = nullptr;
  const Plan* plan_ = nullptr;
  std::size_t next_ = 0;  // In the plan's actions.
  // The step's items, then the values of earlier steps.
  std::vector<Tracked> items_;
  Index created_ = 0;
  std::size_t offloadables_ = 0;  // Of the step's, those that have appeared.
  // In the plan's transfers: those that are due, and those that have begun.
  std::size_t queued_transfers_ = 0;
  std::size_t begun_transfers_ = 0;
  SlotTable<Number> numbers_;
  std::vector<Index> offers_;  // From first_offer_ on; some may no longer be valid.
  std::size_t first_offer_ = 0;
};

}  // namespace dtr::engine::planner
