#include "engine/policy.h"

#include "engine/policies/neighborhood.h"

namespace dtr::engine {

double Policy::cost_of_dropping(const Value& value) {
  return static_cast<double>(value.producer->cost) + Neighborhood().ancestor_cost(engine(), value);
}

}  // namespace dtr::engine
