#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "engine/engine.h"

namespace dtr::engine {

struct PolicyEntry {
  std::string_view name;
  std::string_view summary;
  std::unique_ptr<AttachedPolicy> (*make)();
};

std::span<const PolicyEntry> policies();

// Throws std::invalid_argument, listing the names, if there is no such policy.
const PolicyEntry& find_policy(std::string_view name);

}  // namespace dtr::engine
