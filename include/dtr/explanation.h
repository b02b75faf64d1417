#pragma once

#include <dtr/export.h>

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

namespace dtr {

// What held a device's memory at one moment: a budget's peak, or a refusal.
struct Explanation {
  struct Holding {
    // "weights", "gradients", "optimizer state", "activations", "workspace" or "other".
    std::string kind;
    std::string module;  // Such as "layers.3.mlp (LlamaMLP)". Empty if none is known.
    std::string reason;  // Why activations could not be evicted. Empty if they could.
    std::string remedy;
    std::int64_t bytes = 0;
  };
  struct Recomputation {
    std::string module;
    std::int64_t operators = 0;
    double seconds = 0;
    std::int64_t tiled_operators = 0;  // That ran by rows, in first runs too.
    std::int64_t split_operators = 0;  // Calls that exact=False has split.
  };

  std::string device;
  std::int64_t peak_bytes = 0;                        // The sum of the holdings.
  std::int64_t requested_bytes = 0;                   // What a refused allocation wanted on top.
  std::optional<std::int64_t> suggested_limit_bytes;  // After a refusal, if one can do.
  std::vector<Holding> holdings;
  std::vector<Recomputation> recomputed;  // Since the budget opened.
};

// Prints a few short tables.
DTR_API std::ostream& operator<<(std::ostream& stream, const Explanation& explanation);

}  // namespace dtr
