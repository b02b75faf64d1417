// Numbers and names as people read them.
#pragma once

#include <string>
#include <string_view>

#include "engine/types.h"

namespace dtr::simulator {

std::string format_fixed(double value, int decimals);
// "1.25 ms".
std::string format_time(engine::Nanos time);
// "12,345".
std::string format_count(std::int64_t count);
// "12.5%"; of a whole of 0, "0.0%".
std::string format_share(std::int64_t part, std::int64_t whole);
// At most `length` bytes of whole characters, and an ellipsis if there were more.
std::string shorten(std::string_view text, std::size_t length);

// Each makes any bytes inert in its place: valid UTF-8 with no control character, markup or
// formula.
std::string printable(std::string_view text);
std::string csv_field(std::string_view text);
std::string html_text(std::string_view text);

}  // namespace dtr::simulator
