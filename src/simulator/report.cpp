#include "simulator/report.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <sstream>
#include <tuple>

#include "engine/sizes.h"
#include "explanation/summary.h"
#include "simulator/output.h"
#include "simulator/plot.h"
#include "simulator/report_style.h"
#include "simulator/text.h"
#include "simulator/timeline.h"

namespace dtr::simulator {
namespace {

using engine::Bytes;
using engine::format_size;

constexpr std::size_t kNameLength = 48;
constexpr std::size_t kMostModules = 12;
constexpr std::string_view kEndOfTable = "</table></div>\n";

std::string colour(std::size_t index) {
  return std::string("c").append(std::to_string(index % kColourCount));
}

std::string key(std::string_view style, std::string_view name) {
  return "<span class='key " + std::string(style) + "'>" + html_text(shorten(name, kNameLength)) +
         "</span>";
}

std::string cell(std::string_view text) { return "<td>" + html_text(text) + "</td>"; }

std::string words_cell(std::string_view text) {
  constexpr std::size_t kLongestText = 400;
  return "<td class='words'>" + html_text(shorten(text, kLongestText)) + "</td>";
}

std::string bar_cell(std::string_view style, std::int64_t part, std::int64_t whole) {
  return "<td class='bar " + std::string(style) +
         "'><div style='width:" + format_share(part, whole) + "'></div></td>";
}

// A budget above the unlimited peak does what the peak does.
double percent_of_peak(const Outcome& outcome) {
  const Bytes peak = outcome.workload->unlimited_peak;
  return outcome.limit >= peak
             ? 100
             : 100 * static_cast<double>(outcome.limit) / static_cast<double>(peak);
}

Budget choose_budget(std::span<const Curve> curves, std::string_view policy) {
  const auto rank = [&](const Outcome& outcome) {
    return std::tuple(!outcome.ok(), outcome.policy != policy,
                      std::abs(percent_of_peak(outcome) - 50));
  };
  Outcome best = curves[0][0];
  for (const Curve& curve : curves)
    best = std::ranges::min(best, std::ranges::min(curve, {}, rank), {}, rank);
  return best.budget;
}

// Of all policies at one budget; infinite if none completes.
double least_slowdown(std::span<const Curve> curves, std::size_t budget) {
  double least = std::numeric_limits<double>::infinity();
  for (const Curve& curve : curves) {
    if (curve[budget].ok()) least = std::min(least, curve[budget].slowdown());
  }
  return least;
}

struct Unit {
  std::string name;
  double size = 1;
};

Unit unit_for(double value, double factor, std::initializer_list<const char*> names) {
  Unit unit{.size = 1 / factor};
  for (const char* name : names) {
    unit = {name, unit.size * factor};
    if (value < 2 * factor * unit.size) break;
  }
  return unit;
}

// The bands of the memory plots, from the bottom up, as in Holdings.
struct Band {
  std::string style;
  std::string_view name;
};

class Report {
 public:
  Report(const Outcome& lowest, const Budget& budget, double max_slowdown)
      : workload_(*lowest.workload), lowest_(lowest),
        unlimited_(workload_, Budget(), lowest.policy, max_slowdown),
        limited_(workload_, budget, lowest.policy, max_slowdown) {
    choose_bands();
  }

  std::string render(std::span<const Curve> curves) {
    const std::string name = html_text(workload_.name);
    out_ << "<!DOCTYPE html>\n<html lang='en'><head><meta charset='utf-8'>\n"
            "<meta name='viewport' content='width=device-width, initial-scale=1'>\n"
            "<meta http-equiv='Content-Security-Policy' content=\"default-src 'none'; style-src "
            "'unsafe-inline'\">\n"
         << "<title>" << name << ": memory and time</title>\n<style>" << kReportStyle
         << "</style></head><body>\n<h1>" << name << "</h1>\n";
    write_summary();
    write_heading(
        "Slowdown against budget",
        "Time with recomputation, over time without. A line ends where its policy fails: "
        "“no fit” ran out of things to evict, and “thrashed” passed the limit on slowdown.");
    write_slowdowns(curves);
    write_explanation();
    write_heading("Memory over time",
                  "Colours tell which operator made the tensors that are in memory.");
    write_memory_plots();
    write_heading("What holds the memory, by operator",
                  "At the operator with the highest peak of each run.");
    write_holders();
    write_heading("What is recomputed", "With " + describe_choice() + ".");
    write_recomputed_modules();
    write_recomputed_operators();
    out_ << "</body></html>\n";
    return out_.str();
  }

 private:
  std::string describe_choice() const {
    return describe_budget(chosen_) + " and the policy " + std::string(chosen_.policy);
  }

  void choose_bands() {
    constexpr std::size_t kMostNamed = 7;
    std::vector<OperatorTotals> operators = unlimited_.operators();
    std::ranges::stable_sort(operators, std::greater(), &OperatorTotals::bytes_at_peak);
    bands_.push_back({"fixed", "not evictable (weights, inputs, …)"});
    for (const OperatorTotals& op : operators) {
      const bool invisible = op.bytes_at_peak <= workload_.unlimited_peak / 500;
      if (invisible || holders_.size() == kMostNamed) break;
      bands_.push_back({colour(holders_.size()), op.name});
      holders_.push_back(op.name);
    }
    bands_.push_back({"others", "other operators"});
    bands_.push_back({"running", "the running operator"});
  }

  void write_heading(std::string_view title, std::string_view text) {
    out_ << "<h2>" << title << "</h2>\n<p>" << html_text(text) << "</p>\n";
  }

  void write_notice(std::string_view text) {
    if (!text.empty()) out_ << "<p class='notice'>" << html_text(text) << "</p>\n";
  }

  void begin_table(const std::vector<std::string_view>& headings) {
    out_ << "<div class='scroll'><table><tr>";
    for (const std::string_view heading : headings) out_ << "<th>" << heading << "</th>";
    out_ << "</tr>\n";
  }

  void write_tile(std::string_view label, std::string_view value, std::string_view detail) {
    out_ << "<div>" << html_text(label) << "<b>" << html_text(value) << "</b>" << html_text(detail)
         << "</div>\n";
  }

  void write_summary() {
    out_ << "<p>What a memory budget costs, simulated from the log.</p>\n";
    write_notice(estimate_notice(workload_));
    for (const std::string& warning : workload_.log.warnings) write_notice(warning);
    out_ << "<div class='tiles'>";
    const std::string& device = workload_.log.header.device;
    write_tile("Peak with no limit", format_size(workload_.unlimited_peak),
               device.empty() ? "" : "on " + shorten(device, kNameLength));
    write_tile("Operator time", format_time(workload_.base_cost),
               format_count(workload_.operators) + " operators");
    write_tile("Slowdown", table_cell(chosen_),
               "with " + describe_budget(chosen_) + ", " + std::string(chosen_.policy));
    if (lowest_.ok()) {
      write_tile("Lowest budget", format_size(lowest_.limit),
                 "slowdown " + table_cell(lowest_) + ", " + std::string(lowest_.policy));
    }
    out_ << "</div>\n";
  }

  // First the policies that people train with, and the paper's on request.
  void write_slowdowns(std::span<const Curve> curves) {
    std::vector<Curve> usual;
    std::vector<Curve> others;
    for (const Curve& curve : curves) {
      const std::string_view policy = curve[0].policy;
      const bool is_usual =
          policy == "auto" || policy == "online" || policy == "plan" || policy == chosen_.policy;
      (is_usual ? usual : others).push_back(curve);
    }
    if (usual.empty()) usual.swap(others);
    write_slowdown_plot(usual);
    write_slowdown_table(usual);
    if (others.empty()) return;
    out_ << "<details><summary>The other policies, from the DTR paper</summary>\n";
    write_slowdown_plot(others);
    write_slowdown_table(others);
    out_ << "</details>\n";
  }

  // Bad runs would flatten the good ones, so the axis ends at three times the most that a best
  // policy adds, and at 2 if any run stays below that.
  double highest_plotted_slowdown(std::span<const Curve> curves) const {
    double least = std::numeric_limits<double>::infinity();
    double most = 1;
    double cap = 1;
    for (const Curve& curve : curves) {
      for (std::size_t budget = 0; budget < curve.size(); ++budget) {
        if (!curve[budget].ok()) continue;
        least = std::min(least, curve[budget].slowdown());
        most = std::max(most, curve[budget].slowdown());
        cap = std::max(cap, 1 + 3 * (least_slowdown(curves, budget) - 1));
      }
    }
    if (least < 2) cap = std::min(cap, 2.0);
    cap = std::max(cap, lowest_.slowdown());  // The plot reaches the lowest budget.
    return 1 + std::max(0.02, std::min(most, cap) - 1) * 1.05;
  }

  void write_slowdown_plot(std::span<const Curve> curves) {
    double least = std::min(percent_of_peak(lowest_), 99.0);
    for (const Curve& curve : curves) {
      for (const Outcome& outcome : curve) {
        if (outcome.ok()) least = std::min(least, percent_of_peak(outcome));
      }
    }
    Plot plot({"budget, as a share of the peak with no limit",
               std::max(0.0, least - (100 - least) / 40), 100, "%"},
              {"slowdown", 1, highest_plotted_slowdown(curves), "×"}, 380);
    // Backwards, so that the first policies lie on top.
    for (std::size_t policy = curves.size(); policy-- > 0;) {
      Curve outcomes = curves[policy];
      std::ranges::stable_sort(outcomes, std::greater(), &Outcome::limit);
      const std::string style =
          colour(policy) + (outcomes[0].policy == chosen_.policy ? " chosen" : "");
      std::vector<Point> points = {{100, unlimited_.outcome().slowdown()}};
      for (const Outcome& outcome : outcomes) {
        if (outcome.ok()) {
          points.push_back({percent_of_peak(outcome), outcome.slowdown()});
          plot.dot(points.back(), style,
                   std::string(outcome.policy) + ": " + table_cell(outcome) + " with " +
                       describe_budget(outcome));
        } else {
          if (points.size() > 1) plot.line(points, style);
          points.clear();
        }
      }
      if (points.size() > 1) plot.line(points, style);
    }
    out_ << "<div class='legend'>";
    for (std::size_t policy = 0; policy < curves.size(); ++policy)
      out_ << key(colour(policy), curves[policy][0].policy);
    out_ << "</div>\n" << plot.svg("Slowdown against budget for each policy");
  }

  void write_slowdown_table(std::span<const Curve> curves) {
    std::vector<std::string_view> headings = {"Budget"};
    for (const Curve& curve : curves) headings.push_back(curve[0].policy);
    begin_table(headings);
    for (std::size_t budget = 0; budget < curves[0].size(); ++budget) {
      const std::string least = format_fixed(least_slowdown(curves, budget), 3);
      out_ << "<tr>" << cell(describe_budget(curves[0][budget]));
      for (const Curve& curve : curves) {
        const Outcome& outcome = curve[budget];
        if (!outcome.ok()) {
          out_ << "<td class='failed' title='" << html_text(explain_failure(outcome)) << "'>";
        } else {
          out_ << (format_fixed(outcome.slowdown(), 3) == least ? "<td class='best'>" : "<td>");
        }
        out_ << table_cell(outcome) << "</td>";
      }
      out_ << "</tr>\n";
    }
    out_ << kEndOfTable;
  }

  // Of the recorded run, in the model's terms. An older log has none.
  void write_explanation() {
    const Explanation& peak = workload_.log.explanation;
    if (peak.holdings.empty()) return;
    const bool had_limit = workload_.log.header.limit != engine::kNoLimit;
    write_heading("What holds the memory",
                  "At the peak of the recorded run, " + format_size(peak.peak_bytes) +
                      (had_limit ? ", which had a limit" : ", which had no limit") +
                      ". Only evictable activations can make way for a lower budget.");
    write_sizes("Kind", explanation::by_kind(peak));
    write_reasons(explanation::by_reason(peak));
    write_sizes("Weights and activations of", explanation::by_module(peak, kMostModules));
  }

  void write_sizes(std::string_view title, std::span<const explanation::Line> lines) {
    if (lines.empty()) return;
    const Bytes peak = workload_.log.explanation.peak_bytes;
    begin_table({title, "Memory", "Share of the peak", ""});
    for (const explanation::Line& line : lines) {
      out_ << "<tr>" << words_cell(line.label) << cell(format_size(line.bytes))
           << cell(format_share(line.bytes, peak)) << bar_cell("c0", line.bytes, peak) << "</tr>\n";
    }
    out_ << kEndOfTable;
  }

  void write_reasons(std::span<const explanation::Line> lines) {
    if (lines.empty()) return;
    out_ << "<h3>Why activations stay</h3>\n<div class='scroll'><table><tr><th>Reason</th>"
            "<th>Memory</th><th class='words'>In</th><th class='words'>Remedy</th></tr>\n";
    for (const explanation::Line& line : lines) {
      out_ << "<tr>" << cell(shorten(line.label, kNameLength)) << cell(format_size(line.bytes))
           << words_cell(line.where) << words_cell(line.remedy) << "</tr>\n";
    }
    out_ << kEndOfTable;
  }

  void write_memory_plots() {
    out_ << "<div class='legend'>";
    for (const Band& band : bands_) out_ << key(band.style, band.name);
    out_ << key("replay", "time spent recomputing") << "</div>\n<h3>With no limit</h3>\n";
    write_memory_plot(unlimited_);
    out_ << "<h3>With " << describe_choice() << "</h3>\n";
    if (!chosen_.ok()) write_notice("This run does not complete. " + explain_failure(chosen_));
    write_memory_plot(limited_);
  }

  // Both plots have the same axes.
  void write_memory_plot(const Timeline& timeline) {
    constexpr std::size_t kColumns = 432;
    const double longest = std::max({1.0, unlimited_.duration(), limited_.duration()});
    const double highest = std::max(1.0, static_cast<double>(workload_.unlimited_peak));
    const Unit time = unit_for(longest, 1000, {"ns", "µs", "ms", "s"});
    const Unit size = unit_for(highest, 1024, {"bytes", "KiB", "MiB", "GiB", "TiB"});
    const double top = 1.04 * highest / size.size;
    // Below zero lies the strip that shows recomputation.
    const double strip = &timeline == &limited_ ? top / 14 : 0;
    Plot plot({"operator time, " + time.name, 0, longest / time.size},
              {"memory, " + size.name, -strip, top}, strip > 0 ? 316 : 300);

    const std::vector<Column> columns = timeline.columns(kColumns, holders_);
    const auto outline = [&](const auto& height_of) {
      const double width = timeline.duration() / time.size / kColumns;
      std::vector<Point> points;
      for (std::size_t i = 0; i < columns.size(); ++i) {
        const double height = height_of(columns[i]);
        if (i > 0 && points.back().y == height) {
          points.pop_back();
        } else {
          points.push_back({width * static_cast<double>(i), height});
        }
        points.push_back({width * static_cast<double>(i + 1), height});
      }
      return points;
    };
    // Each band is drawn from zero, and covered by those below it.
    for (auto band = std::ssize(bands_); band-- > 0;) {
      const auto upper_edge = [&](const Column& column) {
        const Holdings& sizes = column.holdings;
        return static_cast<double>(std::reduce(sizes.begin(), sizes.begin() + band + 1)) /
               size.size;
      };
      plot.area(outline(upper_edge), 0, bands_[band].style,
                shorten(bands_[band].name, 4 * kNameLength));
    }
    if (strip > 0) {
      plot.area(
          outline([&](const Column& column) { return strip * (0.8 * column.recomputing - 1); }),
          -strip, "replay", "time spent recomputing");
      plot.horizontal_rule(static_cast<double>(chosen_.limit) / size.size, "budget");
    }
    for (const Mark& mark : timeline.marks()) plot.vertical_rule(mark.time / time.size, mark.text);
    out_ << plot.svg("Memory over time, by the operator that made it");
  }

  void write_holders() {
    const Holdings before = unlimited_.at_peak(holders_);
    const Holdings after = limited_.at_peak(holders_);
    const Bytes most = std::max(std::ranges::max(before), std::ranges::max(after));
    begin_table({"Made by", "With no limit", "", "With " + describe_budget(chosen_), ""});
    for (std::size_t i = 0; i < bands_.size(); ++i) {
      out_ << "<tr><td>" << key(bands_[i].style, bands_[i].name) << "</td>";
      for (const Bytes bytes : {before[i], after[i]}) {
        out_ << cell(format_size(bytes)) << bar_cell(bands_[i].style, bytes, most);
      }
      out_ << "</tr>\n";
    }
    out_ << kEndOfTable;
  }

  // The last cells of a row of either table below. `most` is the time of its longest bar.
  std::string replay_cells(std::int64_t replays, engine::Nanos time, engine::Nanos most) const {
    return cell(format_count(replays)) + cell(format_time(time)) +
           cell(format_share(time, workload_.base_cost)) + bar_cell("replay", time, most);
  }

  void write_recomputed_modules() {
    using Recomputation = Explanation::Recomputation;
    const std::vector<Recomputation> all = limited_.recomputed_modules();
    if (std::ranges::all_of(all, &std::string::empty, &Recomputation::module)) return;
    const auto nanos = [](double seconds) { return static_cast<engine::Nanos>(seconds * 1e9); };
    const std::vector<Recomputation> modules = explanation::by_module(all, kMostModules);
    const engine::Nanos most =
        nanos(std::ranges::max(modules, {}, &Recomputation::seconds).seconds);
    begin_table({"Module", "Recomputations", "Time added", "Share of operator time", ""});
    for (const Recomputation& one : modules) {
      out_ << "<tr>" << words_cell(one.module)
           << replay_cells(one.operators, nanos(one.seconds), most) << "</tr>\n";
    }
    out_ << kEndOfTable;
  }

  void write_recomputed_operators() {
    constexpr std::size_t kMostRows = 15;
    std::vector<OperatorTotals> operators = limited_.operators();
    std::erase_if(operators, [](const OperatorTotals& op) { return op.replays == 0; });
    if (operators.empty()) return write_notice("Nothing is recomputed.");
    std::ranges::stable_sort(operators, std::greater(), &OperatorTotals::replay_time);
    for (; operators.size() > kMostRows; operators.pop_back()) {
      OperatorTotals& rest = operators[kMostRows - 1];
      rest.name = "other operators";
      rest.runs += operators.back().runs;
      rest.replays += operators.back().replays;
      rest.replay_time += operators.back().replay_time;
    }
    const engine::Nanos most =
        std::ranges::max(operators, {}, &OperatorTotals::replay_time).replay_time;
    begin_table(
        {"Operator", "First runs", "Recomputations", "Time added", "Share of operator time", ""});
    for (const OperatorTotals& op : operators) {
      out_ << "<tr>" << cell(shorten(op.name, kNameLength)) << cell(format_count(op.runs))
           << replay_cells(op.replays, op.replay_time, most) << "</tr>\n";
    }
    out_ << kEndOfTable;
  }

  const Workload& workload_;
  const Outcome& lowest_;
  const Timeline unlimited_;
  const Timeline limited_;
  const Outcome& chosen_ = limited_.outcome();
  std::vector<std::string_view> holders_;
  std::vector<Band> bands_;
  std::ostringstream out_;
};

}  // namespace

std::string render_report(std::span<const Curve> curves, const Outcome& lowest,
                          const std::optional<Budget>& budget, double max_slowdown) {
  const Budget shown = budget.value_or(choose_budget(curves, lowest.policy));
  return Report(lowest, shown, max_slowdown).render(curves);
}

}  // namespace dtr::simulator
