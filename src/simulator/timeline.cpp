#include "simulator/timeline.h"

#include <algorithm>

namespace dtr::simulator {
namespace {

using engine::Bytes;
using Kind = engine::Event::Kind;

// An operator that takes no time still needs a place on the axis.
double width_of(engine::Nanos cost) { return std::max(1.0, static_cast<double>(cost)); }

}  // namespace

// Follows the resident bytes of each operator's results, forward in time.
class Timeline::Ledger {
 public:
  Ledger(const Timeline& timeline, std::span<const std::string_view> names)
      : timeline_(timeline), names_(names), bytes_(timeline.names_.size()) {}

  void advance_to(const Run& run) {
    for (; applied_ < run.changes; ++applied_) {
      const Change& change = timeline_.changes_[applied_];
      bytes_[change.op] += change.bytes;
      resident_ += change.bytes;
    }
  }

  Holdings holdings_at(const Run& run) {
    advance_to(run);
    Bytes others = resident_ - bytes_[0];
    const Bytes fixed = std::min(bytes_[0] + run.untracked, run.peak - others);
    const Bytes running = run.peak - fixed - others;
    Holdings holdings = {fixed};
    for (const std::string_view name : names_) {
      const auto found = timeline_.indices_.find(name);
      holdings.push_back(found == timeline_.indices_.end() ? 0 : bytes_[found->second]);
      others -= holdings.back();
    }
    holdings.insert(holdings.end(), {others, running});
    return holdings;
  }

  Bytes bytes_of(std::size_t op) const { return bytes_[op]; }

 private:
  const Timeline& timeline_;
  std::span<const std::string_view> names_;
  std::vector<Bytes> bytes_;
  Bytes resident_ = 0;
  std::size_t applied_ = 0;
};

Timeline::Timeline(const Workload& workload, const Budget& budget, std::string_view policy,
                   double max_slowdown)
    : log_(workload.log) {
  outcome_ = workload.simulate(budget, policy, max_slowdown, this);
}

void Timeline::on_run(const engine::CallInfo& call, Bytes peak, bool replayed) {
  const engine::Trace& trace = log_.trace;
  for (; next_event_ < trace.size() && trace[next_event_].kind != Kind::kCall; ++next_event_) {
    if (trace[next_event_].kind == Kind::kUntracked) untracked_ = trace[next_event_].bytes;
  }
  runs_.push_back({index_of(call.name), duration_, call.cost, peak, untracked_, changes_.size(),
                   next_event_, replayed});
  duration_ += width_of(call.cost);
  if (replayed) {
    ++modules_[call.module].operators;
    modules_[call.module].seconds += engine::to_seconds(call.cost);
  } else {
    ++next_event_;
  }
}

std::vector<Explanation::Recomputation> Timeline::recomputed_modules() const {
  std::vector<Explanation::Recomputation> all;
  all.reserve(modules_.size());
  for (const auto& [module, sum] : modules_)
    all.push_back({std::string(module), sum.operators, sum.seconds});
  return all;
}

void Timeline::on_residency(std::string_view producer, Bytes change) {
  changes_.push_back({index_of(producer), change});
}

std::size_t Timeline::index_of(std::string_view name) {
  const auto [entry, added] = indices_.emplace(name, names_.size());
  if (added) names_.push_back(name);
  return entry->second;
}

Timeline::Run Timeline::peak_run() const {
  return runs_.empty() ? Run() : *std::ranges::max_element(runs_, {}, &Run::peak);
}

std::vector<OperatorTotals> Timeline::operators() const {
  Ledger ledger(*this, {});
  ledger.advance_to(peak_run());
  std::vector<OperatorTotals> totals;
  totals.reserve(names_.size());
  for (std::size_t op = 0; op < names_.size(); ++op)
    totals.push_back({names_[op], op == 0 ? 0 : ledger.bytes_of(op)});
  for (const Run& run : runs_) {
    OperatorTotals& total = totals[run.op];
    ++(run.replayed ? total.replays : total.runs);
    if (run.replayed) total.replay_time += run.cost;
  }
  return totals;
}

Holdings Timeline::at_peak(std::span<const std::string_view> names) const {
  return Ledger(*this, names).holdings_at(peak_run());
}

std::vector<Column> Timeline::columns(std::size_t count,
                                      std::span<const std::string_view> names) const {
  Ledger ledger(*this, names);
  std::vector<Column> columns(count, {.holdings = ledger.holdings_at(Run())});
  for (const Run& run : runs_) {
    const double scale = static_cast<double>(count) / duration_;
    const double begin = run.start * scale;
    const double end = (run.start + width_of(run.cost)) * scale;
    for (auto i = static_cast<std::size_t>(begin); i < count && static_cast<double>(i) < end; ++i) {
      const auto left = static_cast<double>(i);
      if (run.peak > columns[i].peak)
        columns[i] = {ledger.holdings_at(run), run.peak, columns[i].recomputing};
      if (run.replayed) columns[i].recomputing += std::min(end, left + 1) - std::max(begin, left);
    }
  }
  return columns;
}

std::vector<Mark> Timeline::marks() const {
  std::vector<Mark> marks;
  const auto add = [&](std::size_t event, std::string_view text) {
    const auto run = std::ranges::lower_bound(runs_, event, {}, &Run::event);
    if (run != runs_.end()) marks.push_back({run->start, text});
  };
  for (std::size_t i = 0; i < log_.trace.size(); ++i) {
    if (log_.trace[i].kind == Kind::kBackward) add(i, "backward");
  }
  for (const logger::Annotation& annotation : log_.annotations)
    add(annotation.position, annotation.text);
  std::ranges::stable_sort(marks, {}, &Mark::time);
  return marks;
}

}  // namespace dtr::simulator
