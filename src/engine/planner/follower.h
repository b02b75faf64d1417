// Carries out a plan in an engine.
//
// What the plan drops is only offered for eviction, and a replay runs only if something evicted
// needs it. So a plan never evicts without need, also in a smaller step than its own, and whatever
// it leaves missing the engine restores as usual.
#pragma once

#include <deque>
#include <vector>

#include "engine/engine.h"
#include "engine/planner/planner.h"
#include "engine/planner/recorder.h"
#include "engine/policies/slot_table.h"

namespace dtr::engine::planner {

class Follower {
 public:
  // Joins the plan at the moment that the recorder has reached. The step and the plan must last
  // until stop(). REQUIRES: it is not following another, and the steps have one structure so far.
  void start(Engine& engine, const Step& step, const Plan& plan, const Recorder& recorder);
  void stop();
  bool following() const { return plan_ != nullptr; }
  bool has_transfers() const { return following() && !plan_->transfers.empty(); }
  // Whether the plan has no replay or fetch left. The rest of the step may then differ.
  bool is_through() const { return next_ >= end_of_work_; }

  // Whether the plan's next moment has this name. If not, the two below do nothing.
  bool expects(std::string_view name) const;
  // Begins the transfers and runs the replays before that moment.
  void prepare(std::string_view name, bool with_replays);
  std::optional<Way> way(std::string_view name) const;
  // A moment is over. Stops unless `hash`, of the step so far, is as planned.
  void advance(std::uint64_t hash);

  // Null if the plan has nothing to offer.
  Value* victim();
  bool retains(const Value& value) const;
  bool has_dropped(const Value& value) const;

  void on_created(Value& value);
  void on_destroyed(const Value& value);
  void on_evictable(const Value& value);

 private:
  struct Tracked {
    Value* value = nullptr;
    bool held = false;
  };

  Index item_of(const Value& value) const;
  void track_values(const Recorder& recorder);
  void finish_moment();
  void queue_transfers();
  bool begin_transfers();
  void begin_run();
  void end_run();

  Engine* engine_ = nullptr;
  const Step* step_ = nullptr;
  const Plan* plan_ = nullptr;
  std::size_t next_ = 0;  // In the plan's actions.
  std::size_t end_of_work_ = 0;
  // The step's items, then the values of earlier steps.
  std::vector<Tracked> items_;
  Index created_ = 0;
  std::size_t stored_leavers_ = 0;
  // In the plan's transfers: those that are due, and those that have begun.
  std::size_t queued_transfers_ = 0;
  std::size_t begun_transfers_ = 0;
  std::deque<Index> due_fetches_;
  SlotTable<Index, kNone> numbers_;
  std::vector<Index> offers_;  // From first_offer_ on; some may no longer be valid.
  std::size_t first_offer_ = 0;
};

}  // namespace dtr::engine::planner
