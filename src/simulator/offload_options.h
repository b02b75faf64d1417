#pragma once

#include <optional>
#include <string>

#include "engine/link.h"

namespace dtr::simulator {

// As the command line gives them.
struct OffloadOptions {
  std::optional<std::string> destination;  // "none", "host", or any other word for a folder.
  std::optional<std::string> bandwidth;
  std::optional<std::string> limit;

  // The link to simulate, for a log that was recorded with this one. Throws std::invalid_argument.
  engine::Link resolve(const engine::Link& recorded) const;
};

}  // namespace dtr::simulator
