#include "simulator/report_modules.h"

#include <algorithm>
#include <sstream>

#include "engine/sizes.h"
#include "explanation/summary.h"
#include "simulator/text.h"

namespace dtr::simulator {
namespace {

constexpr std::size_t kMostModules = 12;

std::string words_cell(std::string_view text) {
  constexpr std::size_t kLongestText = 400;
  return "<td class='words'>" + html_text(shorten(text, kLongestText)) + "</td>";
}

void write_sizes(std::ostream& out, std::string_view title,
                 const std::vector<explanation::Line>& lines, engine::Bytes peak) {
  if (lines.empty()) return;
  out << "<div class='scroll'><table><tr><th>" << title
      << "</th><th>Memory</th><th>Share of the peak</th><th></th></tr>\n";
  for (const explanation::Line& line : lines) {
    out << "<tr>" << words_cell(line.label) << "<td>" << engine::format_size(line.bytes)
        << "</td><td>" << format_share(line.bytes, peak) << "</td>"
        << bar_cell("c0", line.bytes, peak) << "</tr>\n";
  }
  out << "</table></div>\n";
}

void write_reasons(std::ostream& out, const std::vector<explanation::Line>& lines) {
  if (lines.empty()) return;
  out << "<h3>Why activations stay</h3>\n<div class='scroll'><table><tr><th>Reason</th>"
         "<th>Memory</th><th class='words'>In</th><th class='words'>Remedy</th></tr>\n";
  for (const explanation::Line& line : lines) {
    out << "<tr><td>" << html_text(shorten(line.label, 48)) << "</td><td>"
        << engine::format_size(line.bytes) << "</td>" << words_cell(line.where)
        << words_cell(line.remedy) << "</tr>\n";
  }
  out << "</table></div>\n";
}

}  // namespace

std::string bar_cell(std::string_view style, std::int64_t part, std::int64_t whole) {
  return "<td class='bar " + std::string(style) +
         "'><div style='width:" + format_share(part, whole) + "'></div></td>";
}

std::string render_explanation(const logger::Log& log) {
  const Explanation& peak = log.explanation;
  if (peak.holdings.empty()) return {};
  std::ostringstream out;
  out << "<h2>What holds the memory</h2>\n<p>At the peak of the recorded run, "
      << engine::format_size(peak.peak_bytes)
      << (log.header.limit == engine::kNoLimit ? ", which had no limit" : ", which had a limit")
      << ". Only evictable activations can make way for a lower budget.</p>\n";
  write_sizes(out, "Kind", explanation::by_kind(peak), peak.peak_bytes);
  write_reasons(out, explanation::by_reason(peak));
  write_sizes(out, "Weights and activations of", explanation::by_module(peak, kMostModules),
              peak.peak_bytes);
  return out.str();
}

std::string render_recomputed_modules(std::vector<Explanation::Recomputation> recomputed,
                                      engine::Nanos base_cost) {
  if (std::ranges::all_of(recomputed, &std::string::empty, &Explanation::Recomputation::module)) {
    return {};
  }
  const auto nanos = [](double seconds) { return static_cast<engine::Nanos>(seconds * 1e9); };
  const auto modules = explanation::by_module(std::move(recomputed), kMostModules);
  const engine::Nanos most =
      nanos(std::ranges::max(modules, {}, &Explanation::Recomputation::seconds).seconds);
  std::ostringstream out;
  out << "<div class='scroll'><table><tr><th>Module</th><th>Recomputations</th><th>Time added</th>"
         "<th>Share of operator time</th><th></th></tr>\n";
  for (const Explanation::Recomputation& module : modules) {
    const engine::Nanos time = nanos(module.seconds);
    out << "<tr>" << words_cell(module.module) << "<td>" << format_count(module.operators)
        << "</td><td>" << format_time(time) << "</td><td>" << format_share(time, base_cost)
        << "</td>" << bar_cell("replay", time, most) << "</tr>\n";
  }
  out << "</table></div>\n";
  return out.str();
}

}  // namespace dtr::simulator
