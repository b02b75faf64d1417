// Finds the value with the lowest score without scoring them all.
//
// Note [Ranking]
// A score is weight / staleness, or the weight alone. Evictable values are filed in classes of
// nearly equal weight, the stalest first, so only the head of each class competes. A value is filed
// under a cheap lower bound of its weight. The true weight is computed when the value wins, and
// it competes again if that is higher. Nothing is filed until a step needs its first victim.
#pragma once

#include <array>
#include <vector>

#include "engine/policies/neighborhood.h"
#include "engine/policies/slot_table.h"

namespace dtr::engine {

class RankedPolicy : public AttachedPolicy {
 public:
  Value& choose_victim() override;
  double cost_of_dropping(const Value& value) override {
    return neighborhood_.replay_cost(engine(), value);
  }
  void on_event(const Event& event) override;
  void on_evictable(Value& value, bool evictable) override;
  void on_changed(Value& value) override;

 protected:
  enum class Score : std::uint8_t { kWeight, kWeightPerStaleness };
  explicit RankedPolicy(Score score) : ages_(score == Score::kWeightPerStaleness) {}

  // Whether this step has needed a victim.
  bool active() const { return active_; }

  // Takes constant time, and is at most the weight.
  virtual double bound(const Value& value) { return cost_per_byte(value, 0); }
  virtual double weight(const Value& value) { return bound(value); }

  // The cost of the value's operator plus `extra`, for each of its bytes.
  static double cost_per_byte(const Value& value, double extra) {
    return (static_cast<double>(value.producer->cost) + 1 + extra) /
           static_cast<double>(value.bytes);
  }

  Neighborhood neighborhood_;

 private:
  static constexpr int kClasses = 512;

  struct Entry {
    double order;
    double weight;
    Value* value;
    std::uint32_t slot;
  };
  struct Place {
    int weight_class;
    std::size_t index;
  };

  static int class_of(double weight);
  const Entry& best_head() const;
  void insert(Value& value, double weight);
  void erase(const Value& value);
  void sift(std::vector<Entry>& heap, std::size_t index, const Entry& entry);

  bool ages_;
  bool active_ = false;
  std::array<std::vector<Entry>, kClasses> heaps_;
  std::array<std::uint64_t, kClasses / 64> occupied_{};
  SlotTable<Place> places_;
};

}  // namespace dtr::engine
