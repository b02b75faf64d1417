#include "simulator/output.h"

#include <iomanip>
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/contract.h"
#include "engine/sizes.h"
#include "simulator/text.h"

namespace dtr::simulator {
namespace {

using engine::format_size;
using Json = nlohmann::ordered_json;

std::string format_limit(engine::Bytes limit) {
  return limit == engine::kNoLimit ? "none" : format_size(limit);
}

void print_row(std::ostream& out, std::string_view label, std::string_view value) {
  out << std::left << std::setw(16) << label << value << '\n';
}

void print_notice(std::ostream& out, const Workload& workload) {
  const std::string notice = estimate_notice(workload);
  if (!notice.empty()) out << notice << '\n';
}

std::string to_json(const Outcome& outcome) {
  const engine::SimulationResult& result = outcome.result;
  const std::optional<double> percent = outcome.budget.percent();
  Json json = {
      {"status", outcome.status()},
      {"budget_bytes", outcome.limit == engine::kNoLimit ? Json() : Json(outcome.limit)},
      {"peak_bytes", result.peak_bytes},
      {"base_cost", result.base_cost},
      {"slowdown", outcome.slowdown()},
      {"evictions", result.evictions},
      {"recomputed_ops", result.recomputed_ops},
      {"recompute_cost", result.recompute_cost},
      {"log", outcome.workload->name},
      {"policy", outcome.policy},
      {"budget_percent", percent ? Json(*percent) : Json()},
      {"unlimited_peak_bytes", outcome.workload->unlimited_peak},
  };
  if (result.tiled_ops > 0) json["tiled_ops"] = result.tiled_ops;
  if (outcome.workload->inexact) json["split_ops"] = result.split_ops;
  if (outcome.workload->link.is_open()) {
    json["bandwidth"] = outcome.workload->link.bytes_per_second;
    json["offloaded_bytes"] = result.offloaded_bytes;
    json["transfer_wait"] = result.transfer_wait;
  }
  const std::string& profile = outcome.workload->log.header.cost_profile;
  if (!profile.empty()) json["cost_profile"] = profile;
  if (!outcome.workload->log.partial.empty()) json["partial"] = true;
  if (!outcome.ok()) {
    json["failed_operator"] = result.failed_operator;
    json["needed_bytes"] = result.needed_bytes;
  }
  return json.dump(-1, ' ', true, Json::error_handler_t::replace);
}

void print_csv_row(std::ostream& out, const Outcome& outcome) {
  const engine::SimulationResult& result = outcome.result;
  out << csv_field(outcome.workload->name) << ',' << outcome.policy << ',';
  if (const auto percent = outcome.budget.percent()) out << std::setprecision(15) << *percent;
  out << ',';
  if (outcome.limit != engine::kNoLimit) out << outcome.limit;
  out << ',' << outcome.status() << ',' << (outcome.ok() ? format_fixed(outcome.slowdown(), 6) : "")
      << ',' << result.peak_bytes << ',' << result.base_cost << ',' << result.recompute_cost << ','
      << result.evictions << ',' << result.recomputed_ops << '\n';
}

}  // namespace

std::string estimate_notice(const Workload& workload) {
  const std::string& profile = workload.log.header.cost_profile;
  if (profile.empty()) return {};
  return "Times are estimates for the device profile '" + printable(profile) +
         "', not measurements.";
}

std::string explain_failure(const Outcome& outcome) {
  DTR_REQUIRE(!outcome.ok());
  const engine::SimulationResult& result = outcome.result;
  if (result.status == engine::SimulationResult::Status::kThrashed) {
    return "Stopped at a slowdown of " + format_fixed(outcome.slowdown(), 2) +
           ". Raise the budget or --max-slowdown, or try another policy.";
  }
  std::string text =
      "With nothing left to evict, " + printable(shorten(result.failed_operator, 120)) + " needs " +
      format_size(result.needed_bytes) + " in all. Raise the budget, or try another policy.";
  const std::string& budget = outcome.budget.text();
  if (outcome.limit <= 100 && budget.find_first_not_of("0123456789.") == std::string::npos) {
    text += " A bare number is bytes; a percentage is written like 50%.";
  }
  return text;
}

std::string describe_budget(const Outcome& outcome) {
  if (outcome.limit == engine::kNoLimit) return "no limit";
  return format_size(outcome.limit) + " (" +
         format_share(outcome.limit, outcome.workload->unlimited_peak) + ")";
}

std::string table_cell(const Outcome& outcome) {
  if (outcome.ok()) return format_fixed(outcome.slowdown(), 3) + "×";
  return outcome.status() == "thrashed" ? "thrashed" : "no fit";
}

void print_summary(std::ostream& out, const Workload& workload) {
  const logger::Log& log = workload.log;
  print_row(out, "format",
            log.version == 0 ? "the DTR paper's" : "version " + std::to_string(log.version));
  if (log.version > 0) {
    print_row(out, "recorded with",
              "device " + printable(log.header.device) + ", policy " +
                  printable(log.header.policy) + ", limit " + format_limit(log.header.limit));
  }
  print_row(out, "operators", format_count(workload.operators));
  print_row(out, "operator time", format_time(workload.base_cost));
  print_row(out, "unlimited peak", format_size(workload.unlimited_peak));
  print_row(out, "annotations", format_count(std::ssize(log.annotations)));
  print_notice(out, workload);
}

void print_text(std::ostream& out, const Outcome& outcome) {
  const Workload& workload = *outcome.workload;
  const engine::SimulationResult& result = outcome.result;
  std::string budget = format_limit(outcome.limit);
  if (outcome.limit != engine::kNoLimit) {
    budget += " (" + format_share(outcome.limit, workload.unlimited_peak) +
              " of the unlimited peak, " + format_size(workload.unlimited_peak) + ")";
  }
  print_row(out, "status", outcome.status());
  print_row(out, "policy", outcome.policy);
  print_row(out, "budget", budget);
  if (outcome.ok()) {
    print_row(out, "peak", format_size(result.peak_bytes));
    const bool offloads = workload.link.is_open();
    const std::string waiting =
        offloads ? " + " + format_time(result.transfer_wait) + " of waiting" : "";
    print_row(out, "slowdown",
              table_cell(outcome) + " (" + format_time(result.base_cost) + " + " +
                  format_time(result.recompute_cost) + " of recomputation" + waiting + ")");
    if (offloads) {
      print_row(out, "offloaded",
                format_size(result.offloaded_bytes) + " at " +
                    format_size(workload.link.bytes_per_second) + "/s");
    }
    print_row(out, "evictions", format_count(result.evictions));
    print_row(out, "recomputed ops",
              format_count(result.recomputed_ops) + " (the log has " +
                  format_count(workload.operators) + ")");
    if (result.tiled_ops > 0) print_row(out, "run by rows", format_count(result.tiled_ops));
    if (result.split_ops > 0) print_row(out, "split (inexact)", format_count(result.split_ops));
  } else {
    out << explain_failure(outcome) << '\n';
  }
  print_notice(out, workload);
}

void print_json(std::ostream& out, const Outcome& outcome) { out << to_json(outcome) << '\n'; }

void print_table(std::ostream& out, std::span<const Curve> curves, const Outcome& lowest) {
  constexpr int kWidth = 11;
  const Workload& workload = *lowest.workload;
  out << printable(workload.name) << ": unlimited peak " << format_size(workload.unlimited_peak)
      << ", " << format_count(workload.operators) << " operators, "
      << format_time(workload.base_cost) << '\n';
  print_notice(out, workload);
  out << std::right << std::setw(kWidth) << "budget" << std::setw(8) << "of peak";
  for (const Curve& curve : curves) out << std::setw(kWidth) << curve[0].policy;
  out << '\n';
  for (std::size_t row = 0; row < curves[0].size(); ++row) {
    const engine::Bytes limit = curves[0][row].limit;
    out << std::setw(kWidth) << format_limit(limit) << ' ' << std::setw(7)
        << (limit == engine::kNoLimit ? "" : format_share(limit, workload.unlimited_peak));
    for (const Curve& curve : curves) {
      // The multiplication sign takes two bytes and one column.
      out << std::setw(curve[row].ok() ? kWidth + 1 : kWidth) << table_cell(curve[row]);
    }
    out << '\n';
  }
  if (!lowest.ok()) return;
  out << "The lowest budget is " << describe_budget(lowest) << ", at " << table_cell(lowest)
      << " with " << lowest.policy << ".\n";
}

void print_csv(std::ostream& out, std::span<const Curve> curves) {
  out << "log,policy,budget_percent,budget_bytes,status,slowdown,peak_bytes,base_cost,"
         "recompute_cost,evictions,recomputed_ops\n";
  for (const Curve& curve : curves) {
    for (const Outcome& outcome : curve) print_csv_row(out, outcome);
  }
}

void print_json(std::ostream& out, std::span<const Curve> curves) {
  const char* separator = "[\n";
  for (const Curve& curve : curves) {
    for (const Outcome& outcome : curve) out << std::exchange(separator, ",\n") << to_json(outcome);
  }
  out << "\n]\n";
}

}  // namespace dtr::simulator
