#include "engine/trace.h"

#include <mutex>
#include <set>
#include <string>

namespace dtr::engine {

std::string_view intern(std::string_view name) {
  static std::mutex mutex;
  // Never destroyed: tensors that die during exit still refer to their operators' names.
  static auto* const names = new std::set<std::string, std::less<>>;
  const std::scoped_lock lock(mutex);
  const auto found = names->find(name);
  return found != names->end() ? *found : *names->emplace(name).first;
}

}  // namespace dtr::engine
