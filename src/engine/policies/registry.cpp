#include <array>
#include <stdexcept>
#include <string>

#include "engine/policy.h"

namespace dtr::engine {

std::unique_ptr<Policy> make_lru();

std::span<const PolicyEntry> policies() {
  static constexpr std::array kEntries{
      PolicyEntry{"lru", "least recently used", make_lru},
  };
  return kEntries;
}

const PolicyEntry& find_policy(std::string_view name) {
  std::string names;
  for (const PolicyEntry& entry : policies()) {
    if (entry.name == name) return entry;
    names.append(names.empty() ? "" : ", ").append(entry.name);
  }
  throw std::invalid_argument("unknown policy '" + std::string(name) + "'; use one of: " + names);
}

}  // namespace dtr::engine
