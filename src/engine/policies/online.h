#pragma once

#include "engine/policies/ranked.h"

namespace dtr::engine {

// Evicts the lowest added cost / (bytes * sqrt(staleness)). The added cost counts in full the
// operators that would have to run only for this value. Those around it that are to run anyway
// count by the share of memory that their results will take, as what does not fit runs twice.
// For a value that is stored already, the added cost is that of its fetch.
class OnlinePolicy : public RankedPolicy {
 public:
  OnlinePolicy() : RankedPolicy(Score::kWeightPerStaleness) {}

  bool retains_sources() const override { return active(); }
  double cost_of_dropping(const Value& value) override;

 private:
  double bound(const Value& value) override;
  double weight(const Value& value) override;
  double weight_with(const Value& value, double cost_around) const;
  // What replays besides the value's own would cost.
  double cost_around(const Value& value);
};

}  // namespace dtr::engine
