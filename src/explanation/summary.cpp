#include "explanation/summary.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <map>
#include <sstream>

#include "engine/sizes.h"

namespace dtr::explanation {
namespace {

using Holding = Explanation::Holding;
using Recomputation = Explanation::Recomputation;

constexpr const char* kNoModule = "outside any module";
constexpr const char* kOtherModules = "other modules";

// "layers.3.mlp (MLP)" becomes "layers.*.mlp (MLP)", so that repeated blocks share a line.
std::string generalize(std::string_view module) {
  std::string general;
  while (!module.empty()) {
    const std::string_view part = module.substr(0, module.find_first_of(". "));
    const bool is_number =
        !part.empty() && part.find_first_not_of("0123456789") == std::string::npos;
    // In "3.1", of nested Sequentials, the first number counts blocks and the second names a layer.
    const bool follows_number = general.ends_with("*.");
    general.append(is_number && !follows_number ? "*" : part).append(module.substr(part.size(), 1));
    module.remove_prefix(std::min(module.size(), part.size() + 1));
  }
  return general;
}

std::string name_of(const std::string& module) {
  return module.empty() ? kNoModule : generalize(module);
}

// `label_of` gives an empty label for a holding that does not count.
template <typename LabelOf>
std::vector<Line> sum_by(const Explanation& explanation, LabelOf label_of) {
  std::map<std::string, std::int64_t> sums;
  for (const Holding& holding : explanation.holdings) {
    if (std::string label = label_of(holding); !label.empty())
      sums[std::move(label)] += holding.bytes;
  }
  std::vector<Line> lines;
  for (const auto& [label, bytes] : sums) {
    if (bytes > 0) lines.push_back({.label = label, .bytes = bytes});
  }
  std::ranges::stable_sort(lines, std::greater(), &Line::bytes);
  return lines;
}

// Tells apart the holdings of one reason that have other remedies, such as two custom operators.
std::string key_of_reason(const Holding& holding) {
  return holding.reason.empty() ? "" : holding.reason + '\n' + holding.remedy;
}

std::string percent(std::int64_t part, std::int64_t whole) {
  const double share = whole > 0 ? static_cast<double>(part) / static_cast<double>(whole) : 0;
  return std::to_string(std::lround(100 * share)) + "%";
}

}  // namespace

std::vector<Line> by_kind(const Explanation& explanation) {
  return sum_by(explanation, [](const Holding& holding) {
    if (holding.kind == "other") return std::string("batches and other tensors");
    if (holding.kind != "activations") return holding.kind;
    return std::string(holding.reason.empty() ? "activations, evictable" : "activations that stay");
  });
}

std::vector<Line> by_module(const Explanation& explanation, std::size_t most) {
  std::vector<Line> lines = sum_by(explanation, [](const Holding& holding) {
    const bool counts = holding.kind == "activations" || holding.kind == "weights";
    return counts ? name_of(holding.module) : "";
  });
  for (; lines.size() > most; lines.pop_back()) {
    lines[most - 1].label = kOtherModules;
    lines[most - 1].bytes += lines.back().bytes;
  }
  return lines;
}

std::vector<Line> by_reason(const Explanation& explanation) {
  constexpr std::size_t kMostNamed = 2;
  constexpr std::size_t kMostReasons = 8;
  std::vector<Line> lines = sum_by(explanation, key_of_reason);
  // What takes under a thousandth of the peak is not worth a remedy.
  std::erase_if(lines,
                [&](const Line& line) { return line.bytes < explanation.peak_bytes / 1000; });
  lines.resize(std::min(lines.size(), kMostReasons));
  for (Line& line : lines) {
    const auto module_of = [&](const Holding& holding) {
      return key_of_reason(holding) == line.label ? holding.module : "";
    };
    // A few modules are named with their layers' numbers.
    std::vector<Line> modules = sum_by(explanation, module_of);
    if (modules.size() > kMostNamed) {
      modules = sum_by(explanation, [&](const Holding& one) { return generalize(module_of(one)); });
    }
    for (std::size_t i = 0; i < std::min(modules.size(), kMostNamed); ++i) {
      line.where += (i > 0 ? ", " : "") + modules[i].label;
    }
    if (modules.size() > kMostNamed) line.where += " and others";
    const std::size_t end = line.label.find('\n');
    line.remedy = line.label.substr(end + 1);
    line.label.resize(end);
  }
  return lines;
}

std::vector<Recomputation> by_module(std::vector<Recomputation> all, std::size_t most) {
  const auto add = [](Recomputation& sum, const Recomputation& part) {
    sum.operators += part.operators;
    sum.seconds += part.seconds;
    sum.tiled_operators += part.tiled_operators;
    sum.split_operators += part.split_operators;
  };
  std::map<std::string, Recomputation> sums;
  for (const Recomputation& one : all) add(sums[name_of(one.module)], one);
  all.clear();
  for (const auto& [module, sum] : sums)
    all.push_back({module, sum.operators, sum.seconds, sum.tiled_operators, sum.split_operators});
  std::ranges::stable_sort(all, std::greater(), &Recomputation::seconds);
  for (; all.size() > most; all.pop_back()) {
    all[most - 1].module = kOtherModules;
    add(all[most - 1], all.back());
  }
  return all;
}

std::string format(const Explanation& explanation) {
  constexpr std::size_t kMostModules = 6;
  constexpr int kNumberWidth = 12;
  std::ostringstream text;
  const auto row = [&](const Line& line) {
    text << '\n'
         << std::setw(kNumberWidth) << engine::format_size(line.bytes) << std::setw(6)
         << percent(line.bytes, explanation.peak_bytes) << "  " << line.label;
  };
  const bool is_refusal = explanation.suggested_limit_bytes || explanation.requested_bytes > 0;
  text << "Memory on " << explanation.device
       << (is_refusal ? " at that moment: " : " at the peak: ")
       << engine::format_size(explanation.peak_bytes);
  std::ranges::for_each(by_kind(explanation), row);

  const std::vector<Line> modules = by_module(explanation, kMostModules);
  if (modules.size() > 1 || (modules.size() == 1 && modules[0].label != kNoModule)) {
    text << "\nWeights and activations, by module:";
    std::ranges::for_each(modules, row);
  }
  const std::vector<Line> reasons = by_reason(explanation);
  const bool is_of_activations = std::ranges::all_of(explanation.holdings, [](const Holding& one) {
    return one.reason.empty() || one.kind == "activations";
  });
  if (!reasons.empty())
    text << "\nWhy " << (is_of_activations ? "activations" : "tensors") << " stay:";
  for (const Line& line : reasons) {
    row(line);
    if (!line.where.empty()) text << ", in " << line.where;
    text << '\n' << std::string(kNumberWidth + 8, ' ') << line.remedy;
  }
  if (!explanation.recomputed.empty()) text << "\nRecomputed, by module:";
  for (const Recomputation& one : by_module(explanation.recomputed, kMostModules)) {
    text << '\n'
         << std::fixed << std::setprecision(1) << std::setw(kNumberWidth - 3) << 1000 * one.seconds
         << " ms" << std::setw(6) << one.operators << "  "
         << (one.operators == 1 ? "operator " : "operators ")
         << (one.module == kNoModule ? "" : "in ") << one.module;
    if (one.tiled_operators > 0) text << " (" << one.tiled_operators << " ran by rows)";
    if (one.split_operators > 0) text << ", with " << one.split_operators << " split (inexact)";
  }
  return text.str();
}

}  // namespace dtr::explanation
