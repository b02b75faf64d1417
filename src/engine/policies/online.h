#pragma once

#include "engine/policies/neighborhood.h"
#include "engine/policies/ranked.h"

namespace dtr::engine {

// Evicts the lowest added cost / (bytes * sqrt(staleness)). The added cost counts in full the
// operators that would have to run only for this value. Those that are to run anyway count a
// little, because long runs of evicted values do not fit in memory when they return.
class OnlinePolicy : public RankedPolicy {
 public:
  OnlinePolicy() : RankedPolicy(Score::kWeightPerStaleness) {}

 private:
  double bound(const Value& value) override;
  double weight(const Value& value) override;

  Neighborhood neighborhood_;
};

}  // namespace dtr::engine
