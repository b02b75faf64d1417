// What the writer and the reader of logs agree on; docs/log-format.md specifies the rest.
#pragma once

#include <array>
#include <cstddef>
#include <stdexcept>
#include <string>
#include <string_view>

#include "engine/types.h"

namespace dtr::logger {

inline constexpr int kFormatVersion = 1;

// The values of OUTCOME, in the order of Ending.
inline constexpr auto kEndings =
    std::to_array<std::string_view>({"complete", "failed", "refused", "no_backward"});

// The values of OFFLOADABLE, in the order of engine::Placement. The first is never written.
inline constexpr auto kPlacements =
    std::to_array<std::string_view>({"no", "resident", "stored", "offloaded"});

inline constexpr std::size_t kSplitNumbers = 12;  // In a SPLIT.

inline constexpr std::size_t kMaxLineBytes = std::size_t{16} << 20;
inline constexpr int kMaxNesting = 32;
// For each size, and for the sum of all tensors. A simulation adds a few such sums in 64 bits.
inline constexpr engine::Bytes kMaxBytes = engine::Bytes{1} << 60;
// For the sum of all times, likewise.
inline constexpr engine::Nanos kMaxNanos = engine::Nanos{1} << 56;

// What is wrong with the current line. The reader adds the file and the line.
class Fault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// `text` as a JSON string. Invalid UTF-8 becomes U+FFFD.
std::string to_json_string(std::string_view text);

// Text from a log, quoted, shortened and made safe to show in a terminal.
std::string excerpt(std::string_view text);

}  // namespace dtr::logger
