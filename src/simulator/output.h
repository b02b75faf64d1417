// Results for the terminal and for other programs.
#pragma once

#include <ostream>
#include <span>
#include <string>

#include "simulator/sweep.h"

namespace dtr::simulator {

// A sentence if the log's costs are estimates, else empty.
std::string estimate_notice(const Workload& workload);
// Why the simulation stopped. REQUIRES: !outcome.ok().
std::string explain_failure(const Outcome& outcome);
// "1.50 GiB (40.0%)", or "no limit".
std::string describe_budget(const Outcome& outcome);
// "1.234×", "thrashed" or "no fit".
std::string table_cell(const Outcome& outcome);

void print_summary(std::ostream& out, const Workload& workload);
void print_text(std::ostream& out, const Outcome& outcome);
void print_json(std::ostream& out, const Outcome& outcome);

// A row for each budget and a column for each policy. All curves are of the workload of `lowest`.
void print_table(std::ostream& out, std::span<const Curve> curves, const Outcome& lowest);
void print_csv(std::ostream& out, std::span<const Curve> curves);
void print_json(std::ostream& out, std::span<const Curve> curves);

}  // namespace dtr::simulator
