#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "engine/types.h"

namespace dtr::engine {

inline constexpr std::string_view kSizeForms =
    "a number of bytes, or a number with a unit such as '2GiB', '512 MB' or '1.5g' (KB, MB, GB and "
    "TB are powers of 1000; KiB, MiB, GiB, TiB and the bare k, m, g, t are powers of 1024)";

// Reads one of kSizeForms, in any case, rounding down. Empty if malformed, negative or too large.
std::optional<Bytes> parse_size(std::string_view text);
// 0.8 for "80%". Empty unless it is above 0 and at most 100%.
std::optional<double> parse_percentage(std::string_view text);

// For people: "1.50 GiB".
std::string format_size(Bytes bytes);

}  // namespace dtr::engine
