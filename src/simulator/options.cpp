#include "simulator/options.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <stdexcept>
#include <thread>

#include "engine/policies/registry.h"
#include "engine/sizes.h"
#include "logger/format.h"
#include "simulator/text.h"

namespace dtr::simulator {
namespace {

engine::Bytes parse_bandwidth(const std::string& text) {
  const auto bytes =
      engine::parse_size(text.ends_with("/s") ? text.substr(0, text.size() - 2) : text);
  if (bytes && *bytes > 0) return *bytes;
  throw std::invalid_argument("invalid bandwidth " + logger::excerpt(text) +
                              "; give a size for each second, such as 25GB/s");
}

engine::Bytes parse_offload_limit(const std::string& text) {
  if (text == "auto" || text == "none") return engine::kNoLimit;
  if (const auto bytes = engine::parse_size(text)) return *bytes;
  throw std::invalid_argument("invalid offload limit " + logger::excerpt(text) + "; give " +
                              std::string(engine::kSizeForms));
}

std::string parse_destination(const std::string& text) {
  if (text == "host" || text == "disk" || text == "none") return text;
  throw std::invalid_argument("invalid --offload " + logger::excerpt(text) +
                              "; give host, disk or none");
}

void check_output_path(const std::string& path, const std::vector<std::string>& logs) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  for (const std::string& log : logs) {
    if (fs::equivalent(log, path, ignored)) {
      throw std::invalid_argument("the output " + path +
                                  " would overwrite the log; choose another file");
    }
  }
  if (!fs::is_directory(fs::absolute(path).parent_path(), ignored)) {
    throw std::invalid_argument("cannot write " + path + ": its folder does not exist");
  }
}

void check(const Options& options) {
  if (std::isnan(options.max_slowdown) || options.max_slowdown < 1) {
    throw std::invalid_argument("--max-slowdown must be at least 1, which allows no recomputation");
  }
  engine::find_policy(options.policy);
  for (const std::string& policy : options.policies) engine::find_policy(policy);
  if ((options.budgets && options.budgets->empty()) || options.policies.empty()) {
    throw std::invalid_argument("--budgets and --policies each need at least one value");
  }
  if (!options.output.empty()) check_output_path(options.output, options.logs);
}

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

template <typename Value, typename Parse>
void add_parsed(CLI::App& command, const char* name, std::optional<Value>& option, Parse parse,
                const std::string& help) {
  command.add_option_function<std::string>(
      name, [&option, parse](const std::string& text) { option = parse(text); }, help);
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

void add_budget(CLI::App& command, Options& options, const std::string& usual) {
  const auto parse = [](const std::string& text) { return Budget(text); };
  add_parsed(command, "--budget", options.budget, parse,
             "A size (2GiB) or a percentage of the log's unlimited peak (50%); default: " + usual);
}

void add_policy(CLI::App& command, Options& options) {
  command.add_option("--policy", options.policy, "How to choose what to evict")
      ->capture_default_str();
}

void add_max_slowdown(CLI::App& command, Options& options, double usual, const char* help) {
  const auto set = [&options](double most) {
    options.max_slowdown = options.max_slowdown_of_lowest = most;
  };
  command.add_option_function<double>("--max-slowdown", set, help)
      ->default_str(format_fixed(usual, 0));
}

void add_grid_options(CLI::App& command, Options& options) {
  using Texts = std::vector<std::string>;
  command
      .add_option_function<Texts>(
          "--budgets",
          [&options](const Texts& texts) { options.budgets.emplace(texts.begin(), texts.end()); },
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

void add_overrides_of_the_log(CLI::App& command, Options& options) {
  add_parsed(
      command, "--offload", options.offload, parse_destination,
      "Also evict by moving: to 'host', to 'disk', or 'none'; default: as the log was recorded");
  add_parsed(command, "--bandwidth", options.bandwidth, parse_bandwidth,
             "Of each direction; default: the log's, else 25GB/s to the host and 2GB/s to a disk");
  add_parsed(command, "--offload-limit", options.offload_limit, parse_offload_limit,
             "The most bytes to offload; default: the log's, else none");
  command.add_flag_function(
      "--inexact,!--exact", [&options](std::int64_t votes) { options.inexact = votes > 0; },
      "Split products and sums as exact=False does; default: as the log was recorded");
}

}  // namespace

engine::Link Options::link_for(const engine::Link& recorded) const {
  engine::Link link = offload == "none" ? engine::Link() : recorded;
  if (offload && offload != "none" && !link.is_open()) {
    link.bytes_per_second =
        offload == "host" ? engine::kUsualHostBytesPerSecond : engine::kUsualDiskBytesPerSecond;
  }
  if (bandwidth) link.bytes_per_second = *bandwidth;
  if (offload_limit) link.capacity = *offload_limit;
  if (offload == "none" ? bandwidth || offload_limit : offload_limit && !link.is_open()) {
    throw std::invalid_argument(
        "--bandwidth and --offload-limit need --offload host or --offload disk");
  }
  return link;
}

void add_commands(CLI::App& app, Options& options) {
  options.jobs = std::max(1U, std::thread::hardware_concurrency());
  for (const engine::PolicyEntry& entry : engine::policies())
    options.policies.emplace_back(entry.name);

  app.set_version_flag("--version", "dtr " DTR_VERSION);
  app.require_subcommand(0, 1);
  app.callback([&options] { check(options); });

  CLI::App& simulate = *app.add_subcommand("simulate", "Replay one log at one budget");
  add_log(simulate, options);
  add_budget(simulate, options, "no limit");
  add_policy(simulate, options);
  add_format_flag(simulate, options, "json", "Print one JSON object, also if the budget fails");

  CLI::App& lowest = *app.add_subcommand("lowest", "Find the lowest budget that completes");
  add_log(lowest, options);
  add_policy(lowest, options);
  add_max_slowdown(lowest, options, kBudgetsMaxSlowdown, "The most slowdown to accept");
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
  add_budget(report, options, "the one of --budgets nearest 50% that completes");
  add_policy(report, options);
  add_grid_options(report, options);

  for (CLI::App* command : {&simulate, &lowest, &sweep, &report}) {
    add_overrides_of_the_log(*command, options);
    command->footer(policy_help());
  }
  for (CLI::App* command : {&simulate, &sweep, &report})
    add_max_slowdown(*command, options, kDefaultMaxSlowdown, "Stop as thrashed past this slowdown");
}

}  // namespace dtr::simulator
