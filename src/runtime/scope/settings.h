#pragma once

#include <memory>
#include <optional>
#include <string>

#include "cost/profile.h"
#include "transfer/destination.h"

namespace dtr::runtime {

// Where a scope offloads to. All are empty if it does not.
struct Offloading {
  std::shared_ptr<transfer::Destination> destination;
  engine::Bytes limit = 0;
  bool covers_models = false;  // The option offload_model.
};

// A budget's options, with those that it inherits filled in.
struct Settings {
  engine::Bytes limit = engine::kNoLimit;
  bool automatic = false;  // Whether the limit is what the device had room for.
  bool minimal = false;    // Whether it is found anew for each step; see Note [The least limit].
  std::string policy = "auto";
  bool strict = true;
  double max_slowdown = 3;
  std::optional<engine::Bytes> min_bytes;  // If empty, see Note [Small results].
  const cost::Profile* profile = &cost::find_profile(cost::kDefaultProfile);
  bool replay_nondeterministic = false;
  bool tiles = true;
  bool exact = true;
  Offloading offloading;
};

}  // namespace dtr::runtime
