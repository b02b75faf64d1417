#pragma once

#include <unordered_set>
#include <vector>

#include "engine/graph.h"

namespace dtr::engine {

inline double evicted_cost(const Value& value, bool ancestors) {
  std::unordered_set<const Operator*> seen;
  std::vector<const Value*> stack{&value};
  double cost = 0;
  while (!stack.empty() && seen.size() < 64) {
    const Value* top = stack.back();
    stack.pop_back();
    if (ancestors) {
      if (!seen.insert(top->producer).second) continue;
      cost += static_cast<double>(top->producer->cost);
      for (const auto& input : top->producer->inputs) {
        if (!input.value->resident) stack.push_back(input.value);
      }
      continue;
    }
    for (const auto& use : top->consumers) {
      for (const auto& output : use.op->outputs) {
        if (output.value == nullptr || output.value->resident) continue;
        if (seen.insert(use.op).second)
          cost += static_cast<double>(use.op->cost);
        else
          continue;
        stack.push_back(output.value);
      }
    }
  }
  return cost;
}

}  // namespace dtr::engine
