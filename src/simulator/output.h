// Results for the terminal and for other programs.
#pragma once

#include <ostream>
#include <span>
#include <string>

#include "simulator/workload.h"

namespace dtr::simulator {

// A sentence if the log's costs are estimates, else empty.
std::string estimate_notice(const Workload& workload);
// Why the simulation stopped. REQUIRES: !outcome.ok().
std::string explain_failure(const Outcome& outcome);
// "1.234×", "thrashed" or "no fit".
std::string table_cell(const Outcome& outcome);

void print_summary(std::ostream& out, const Workload& workload);
void print_text(std::ostream& out, const Outcome& outcome);
void print_json(std::ostream& out, const Outcome& outcome);

// These take a sweep's outcomes, in its order.
// `lowest` has one outcome for each log.
void print_table(std::ostream& out, std::span<const Outcome> outcomes, std::size_t budget_count,
                 std::span<const Outcome> lowest);
void print_csv(std::ostream& out, std::span<const Outcome> outcomes);
void print_json(std::ostream& out, std::span<const Outcome> outcomes);

}  // namespace dtr::simulator
