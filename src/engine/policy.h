#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "engine/graph.h"
#include "engine/trace.h"

namespace dtr::engine {

class Engine;

// Chooses what to evict. The choice may depend on the trace and the limit alone: not on wall-clock
// time, addresses, external values or the size of the request. Then a simulation predicts a run.
class Policy : public Observer {
 public:
  // REQUIRES: engine.evictable() is not empty. Returns one of its values.
  virtual Value& choose_victim(const Engine& engine) = 0;

  void on_event(const Event& /*event*/) override {}
};

struct PolicyEntry {
  std::string_view name;
  std::string_view summary;
  std::unique_ptr<Policy> (*make)();
};

std::span<const PolicyEntry> policies();

// Throws std::invalid_argument, listing the names, if there is no such policy.
const PolicyEntry& find_policy(std::string_view name);

}  // namespace dtr::engine
