// The parts of the report that speak of the model: its kinds of tensors, modules and reasons.
#pragma once

#include <string>
#include <string_view>

#include "logger/log_reader.h"

namespace dtr::simulator {

// A table's cell with a bar in the colour `style`.
std::string bar_cell(std::string_view style, std::int64_t part, std::int64_t whole);

// Each is empty if the log does not say.
std::string render_explanation(const logger::Log& log);
std::string render_recomputed_modules(std::vector<Explanation::Recomputation> recomputed,
                                      engine::Nanos base_cost);

}  // namespace dtr::simulator
