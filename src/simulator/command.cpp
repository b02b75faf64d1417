#include "simulator/command.h"

#include <array>
#include <cerrno>
#include <fstream>
#include <sstream>
#include <system_error>

#include "simulator/options.h"
#include "simulator/output.h"
#include "simulator/report.h"
#include "simulator/sweep.h"
#include "simulator/text.h"

namespace dtr::simulator {
namespace {

std::vector<Budget> usual_budgets() {
  const std::array texts{"90%", "80%", "70%", "60%", "50%", "40%", "30%", "20%", "10%"};
  return {texts.begin(), texts.end()};
}

// Evenly spaced between the peak and the lowest budget, which is the last.
std::vector<Budget> budgets_down_to(const Outcome& lowest) {
  constexpr engine::Bytes kCount = 9;
  const engine::Bytes step = (lowest.workload->unlimited_peak - lowest.limit) / kCount;
  std::vector<Budget> budgets;
  for (engine::Bytes i = step > 0 ? kCount - 1 : 0; i >= 0; --i)
    budgets.emplace_back(std::to_string(lowest.limit + i * step));
  return budgets;
}

class Command {
 public:
  Command(const Options& options, const Console& console)
      : options_(options), console_(console),
        workloads_(load_workloads(options.logs, options.jobs)) {
    for (Workload& workload : workloads_) {
      workload.link = options_.link_for(workload.log.header.link);
      workload.inexact = options_.inexact.value_or(!workload.log.header.exact);
      for (const std::string& warning : workload.log.warnings) {
        console_.err << "dtr: warning: " << printable(warning) << '\n';
      }
    }
  }

  int run(std::string_view command) const {
    if (command == "simulate") {
      return print(workloads_[0].simulate(options_.budget.value_or(Budget()), options_.policy,
                                          options_.max_slowdown));
    }
    if (command == "lowest") return print(find_lowest(workloads_[0], options_.policy));
    if (command == "check") check();
    if (command == "sweep") print_sweep();
    if (command == "report") report();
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
    const std::vector<Curve> curves = run_sweep(options_.budgets.value_or(usual_budgets()));
    std::ostringstream text;
    if (options_.format == "json") {
      print_json(text, curves);
    } else if (options_.format == "csv") {
      print_csv(text, curves);
    } else {
      const std::size_t each = options_.policies.size();
      for (std::size_t i = 0; i < workloads_.size(); ++i) {
        if (i > 0) text << '\n';
        print_table(text, std::span(curves).subspan(i * each, each),
                    find_lowest(workloads_[i], options_.policies[0]));
      }
    }
    write(text.str());
  }

  void report() const {
    const Outcome lowest = find_lowest(workloads_[0], options_.policy);
    const std::vector<Curve> curves = run_sweep(options_.budgets.value_or(budgets_down_to(lowest)));
    write(render_report(curves, lowest, options_.budget, options_.max_slowdown));
    console_.out << "Wrote " << printable(options_.output) << '\n';
  }

  std::vector<Curve> run_sweep(std::span<const Budget> budgets) const {
    const auto show_progress = [this](std::size_t done, std::size_t total) {
      if (!options_.progress) return;
      constexpr std::size_t kWidth = 40;
      std::string bar(kWidth * done / total, '#');
      bar.resize(kWidth, '.');
      console_.err << "\r[" << bar << "] " << done << '/' << total << (done == total ? "\n" : "")
                   << std::flush;
    };
    return sweep(workloads_, options_.policies, budgets, options_.max_slowdown, options_.jobs,
                 show_progress);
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
  std::vector<Workload> workloads_;
};

}  // namespace

int run_command(int argc, const char* const* argv, const Console& console) {
  Options options{.progress = console.interactive};
  CLI::App app("Replays a logged training step, to tell what a memory budget would cost.", "dtr");
  try {
    add_commands(app, options);
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) {
      console.err << app.help();
      return kExitBadInput;
    }
    const int status = Command(options, console).run(app.get_subcommands().front()->get_name());
    if (!console.out.flush()) throw std::runtime_error("cannot write to the standard output");
    return status;
  } catch (const CLI::ParseError& error) {  // Or a request for help or the version.
    return app.exit(error, console.out, console.err) == 0 ? 0 : kExitBadInput;
  } catch (const std::exception& error) {
    console.err << "dtr: " << printable(error.what()) << '\n';
    return kExitBadInput;
  }
}

}  // namespace dtr::simulator
