#include "simulator/options.h"
#include "engine/policies/registry.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <thread>

namespace dtr::simulator {
namespace {

std::string policy_help() {
  constexpr std::size_t kWidth = 12;
  std::string help = "Policies:";
  for (const engine::PolicyEntry& entry : engine::policies()) {
    std::string name(entry.name);
    name.resize(std::max(kWidth, name.size() + 1), ' ');
    help.append("\n  ").append(name).append(entry.summary);
  }
  return help;
}

void add_log(CLI::App& command, Options& options) {
  command
      .add_option_function<std::string>(
          "LOG", [&options](const std::string& path) { options.logs = {path}; },
          "A log from torch-dtr, or in the DTR paper's format")
      ->required();
}

void add_format_flag(CLI::App& command, Options& options, const std::string& format,
                     const std::string& help) {
  command.add_flag_callback(
      "--" + format, [&options, format] { options.format = format; }, help);
}

void add_run_options(CLI::App& command, Options& options, const std::string& default_budget) {
  command.add_option_function<std::string>(
      "--budget", [&options](const std::string& text) { options.budget = text; },
      "A size (2GiB) or a percentage of the log's unlimited peak (50%); default: " +
          default_budget);
  command.add_option("--policy", options.policy, "How to choose what to evict")
      ->capture_default_str();
}

void add_grid_options(CLI::App& command, Options& options) {
  command
      .add_option("--budgets", options.budgets,
                  "Sizes or percentages, between commas or spaces; default: 90% to 10%, or for a "
                  "report from the peak to the lowest")
      ->delimiter(',');
  command
      .add_option("--policies", options.policies, "Names, between commas or spaces; default: all")
      ->delimiter(',');
  command.add_option("-j,--jobs", options.jobs, "Parallel workers; default: one for each core")
      ->check(CLI::Range(1, 1024));
  command.add_flag("--progress,!--no-progress", options.progress,
                   "Show a progress bar; default: on a terminal");
}

void add_offload_options(CLI::App& command, OffloadOptions& offload) {
  const auto add = [&](const char* name, std::optional<std::string>& option, const char* help) {
    command.add_option_function<std::string>(
        name, [&option](const std::string& text) { option = text; }, help);
  };
  add("--offload", offload.destination,
      "Also evict by moving: to 'host', to 'disk', or 'none'; default: as the log was recorded");
  add("--bandwidth", offload.bandwidth,
      "Of each direction; default: the log's, else 25GB/s to the host and 2GB/s to a disk");
  add("--offload-limit", offload.limit, "The most bytes to offload; default: the log's, else none");
}

}  // namespace

std::variant<Options, int> parse_options(int argc, const char* const* argv,
                                         const Console& console) {
  Options options;
  options.jobs = std::max(1U, std::thread::hardware_concurrency());
  options.progress = console.interactive;
  for (const engine::PolicyEntry& entry : engine::policies())
    options.policies.emplace_back(entry.name);

  CLI::App app("Replays a logged training step, to tell what a memory budget would cost.", "dtr");
  app.set_version_flag("--version", "dtr " DTR_VERSION);
  app.require_subcommand(0, 1);

  CLI::App& simulate = *app.add_subcommand("simulate", "Replay one log at one budget");
  add_log(simulate, options);
  add_run_options(simulate, options, "no limit");
  add_format_flag(simulate, options, "json", "Print one JSON object, also if the budget fails");

  CLI::App& lowest = *app.add_subcommand("lowest", "Find the lowest budget that completes");
  add_log(lowest, options);
  lowest.add_option("--policy", options.policy, "How to choose what to evict")
      ->capture_default_str();
  lowest.add_option("--max-slowdown", options.max_slowdown, "The most slowdown to accept")
      ->default_str("3");
  lowest.footer(policy_help());
  add_format_flag(lowest, options, "json", "Print one JSON object, as simulate does");

  CLI::App& sweep = *app.add_subcommand("sweep", "Replay logs on a grid of budgets and policies");
  sweep.add_option("LOG", options.logs, "One or more logs")->required();
  add_grid_options(sweep, options);
  sweep.add_option("--format", options.format, "How to print the results")
      ->check(CLI::IsMember({"table", "csv", "json"}))
      ->capture_default_str();
  add_format_flag(sweep, options, "csv", "Short for --format csv");
  add_format_flag(sweep, options, "json", "Short for --format json");
  sweep.add_option("-o,--output", options.output, "Write to this file");

  add_log(*app.add_subcommand("check", "Validate a log"), options);

  CLI::App& report = *app.add_subcommand("report", "Write a page with plots");
  add_log(report, options);
  report.add_option("-o,--output", options.output, "The HTML file to write")->required();
  add_run_options(report, options, "the one of --budgets nearest 50% that completes");
  add_grid_options(report, options);

  for (CLI::App* command : {&simulate, &lowest, &sweep, &report}) {
    add_offload_options(*command, options.offload);
    command->add_flag_function(
        "--inexact,!--exact", [&options](std::int64_t votes) { options.inexact = votes > 0; },
        "Split products and sums as exact=False does; default: as the log was recorded");
  }
  for (CLI::App* command : {&simulate, &sweep, &report}) {
    command
        ->add_option("--max-slowdown", options.max_slowdown, "Stop as thrashed past this slowdown")
        ->capture_default_str();
    command->footer(policy_help());
  }

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error, console.out, console.err) == 0 ? 0 : kExitBadInput;
  }
  if (app.get_subcommands().empty()) {
    console.err << app.help();
    return kExitBadInput;
  }
  const CLI::App& command = *app.get_subcommands().front();
  const auto is_given = [&](const char* name) {
    const CLI::Option* option = command.get_option_no_throw(name);
    return option != nullptr && option->count() > 0;
  };
  options.command = command.get_name();
  options.has_own_budgets = is_given("--budgets");
  if (is_given("--max-slowdown")) options.max_slowdown_of_lowest = options.max_slowdown;
  return options;
}

}  // namespace dtr::simulator
