#include "simulator/command.h"

#include <cerrno>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <system_error>

#include "engine/policies/registry.h"
#include "simulator/options.h"
#include "simulator/output.h"
#include "simulator/report.h"
#include "simulator/sweep.h"
#include "simulator/text.h"

namespace dtr::simulator {
namespace {

// Checks the options as it is made, so that a mistake in them does not wait for a long log.
class Command {
 public:
  Command(const Options& options, const Console& console)
      : options_(options), console_(console), grid_{.policies = options.policies,
                                                    .max_slowdown = options.max_slowdown} {
    if (std::isnan(options.max_slowdown) || options.max_slowdown < 1) {
      throw std::invalid_argument(
          "--max-slowdown must be at least 1, which allows no recomputation");
    }
    if (options.budget) budget_.emplace(*options.budget);
    for (const std::string& budget : options.budgets) grid_.budgets.emplace_back(budget);
    engine::find_policy(options.policy);
    for (const std::string& policy : options.policies) engine::find_policy(policy);
    if (grid_.budgets.empty() || grid_.policies.empty()) {
      throw std::invalid_argument("--budgets and --policies each need at least one value");
    }
    if (!options.output.empty()) check_output_path();
  }

  int run() {
    workloads_ = load_workloads(options_.logs, options_.jobs);
    for (Workload& workload : workloads_) {
      workload.link = options_.offload.resolve(workload.log.header.link);
      workload.inexact = options_.inexact.value_or(!workload.log.header.exact);
      for (const std::string& warning : workload.log.warnings) {
        console_.err << "dtr: warning: " << printable(warning) << '\n';
      }
    }
    if (options_.command == "simulate") {
      return print(workloads_[0].simulate(budget_.value_or(Budget()), options_.policy,
                                          options_.max_slowdown));
    }
    if (options_.command == "lowest") return print(find_lowest(workloads_[0], options_.policy));
    if (options_.command == "check") check();
    if (options_.command == "sweep") print_sweep();
    if (options_.command == "report") report();
    return 0;
  }

 private:
  Outcome find_lowest(const Workload& workload, std::string_view policy) const {
    return workload.find_lowest(policy, options_.max_slowdown_of_lowest);
  }

  int print(const Outcome& outcome) const {
    if (options_.format == "json") {
      print_json(console_.out, outcome);
    } else {
      print_text(console_.out, outcome);
    }
    return outcome.ok() ? 0 : kExitBudgetFailed;
  }

  void check() const {
    console_.out << printable(options_.logs[0])
                 << (workloads_[0].log.partial.empty() ? ": ok\n" : ": readable, but partial\n");
    print_summary(console_.out, workloads_[0]);
  }

  void print_sweep() const {
    const std::vector<Outcome> outcomes = run_grid();
    std::ostringstream text;
    if (options_.format == "json") {
      print_json(text, outcomes);
    } else if (options_.format == "csv") {
      print_csv(text, outcomes);
    } else {
      std::vector<Outcome> lowest;
      lowest.reserve(workloads_.size());
      for (const Workload& workload : workloads_)
        lowest.push_back(find_lowest(workload, grid_.policies[0]));
      print_table(text, outcomes, grid_.budgets.size(), lowest);
    }
    write(text.str());
  }

  void report() {
    const Outcome lowest = find_lowest(workloads_[0], options_.policy);
    if (!options_.has_own_budgets) grid_.budgets = budgets_down_to(lowest);
    const std::vector<Outcome> outcomes = run_grid();
    const Budget budget = budget_.value_or(choose_budget(outcomes, options_.policy));
    const Timeline unlimited(workloads_[0], Budget(), options_.policy, options_.max_slowdown);
    const Timeline limited(workloads_[0], budget, options_.policy, options_.max_slowdown);
    write(render_report(outcomes, grid_.budgets.size(), unlimited, limited, lowest));
    console_.out << "Wrote " << printable(options_.output) << '\n';
  }

  std::vector<Outcome> run_grid() const {
    return sweep(workloads_, grid_, options_.jobs, [this](std::size_t done, std::size_t total) {
      if (!options_.progress) return;
      constexpr std::size_t kWidth = 40;
      std::string bar(kWidth * done / total, '#');
      bar.resize(kWidth, '.');
      console_.err << "\r[" << bar << "] " << done << '/' << total << (done == total ? "\n" : "")
                   << std::flush;
    });
  }

  void check_output_path() const {
    namespace fs = std::filesystem;
    const std::string& path = options_.output;
    std::error_code ignored;
    for (const std::string& log : options_.logs) {
      if (fs::equivalent(log, path, ignored)) {
        throw std::invalid_argument("the output " + path +
                                    " would overwrite the log; choose another file");
      }
    }
    if (!fs::is_directory(fs::absolute(path).parent_path(), ignored)) {
      throw std::invalid_argument("cannot write " + path + ": its folder does not exist");
    }
  }

  void write(const std::string& text) const {
    if (options_.output.empty()) {
      console_.out << text;
    } else if (!(std::ofstream(options_.output, std::ios::binary) << text << std::flush)) {
      const int error = errno;
      throw std::system_error(error, std::generic_category(), "cannot write " + options_.output);
    }
  }

  const Options& options_;
  const Console& console_;
  std::optional<Budget> budget_;
  Grid grid_;
  std::vector<Workload> workloads_;
};

}  // namespace

int run_command(int argc, const char* const* argv, const Console& console) {
  try {
    const auto parsed = parse_options(argc, argv, console);
    if (const int* status = std::get_if<int>(&parsed)) return *status;
    const int status = Command(std::get<Options>(parsed), console).run();
    if (!console.out.flush()) throw std::runtime_error("cannot write to the standard output");
    return status;
  } catch (const std::exception& error) {
    console.err << "dtr: " << printable(error.what()) << '\n';
    return kExitBadInput;
  }
}

}  // namespace dtr::simulator
