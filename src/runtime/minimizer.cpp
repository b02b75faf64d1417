#include "runtime/minimizer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/lowest.h"
#include "engine/simulation.h"
#include "locking/lock.h"

namespace dtr::runtime {
namespace {

using engine::Event;

constexpr std::size_t kMostEvents = 1 << 18;  // A longer stretch is no training step.
constexpr double kMostSimulatedSlowdown = 10;

int size_class(double size) { return static_cast<int>(std::log1p(size) / std::log(1.04)); }

}  // namespace

void Minimizer::begin_step(engine::Bytes untracked) {
  trace_ = {{.kind = Event::Kind::kUntracked, .bytes = untracked}};
  ids_.clear();
  last_id_ = 0;
}

// Values of earlier steps are left out.
void Minimizer::on_event(const Event& event) {
  if (trace_.empty() || event.kind == Event::Kind::kConstant) return;
  if (trace_.size() == kMostEvents) return trace_.clear();
  Event own = event;
  if (event.kind == Event::Kind::kCall) {
    own.inputs.clear();
    for (const engine::ValueId input : event.inputs) {
      if (ids_.contains(input)) own.inputs.push_back(ids_[input]);
    }
    for (engine::Result& result : own.results) {
      if (result.overwrites >= 0) {
        const auto old = ids_.extract(event.inputs[result.overwrites]);
        result.overwrites =
            old ? static_cast<int>(std::ranges::find(own.inputs, old.mapped()) - own.inputs.begin())
                : -1;
      }
      result.id = ids_[result.id] = ++last_id_;
    }
  } else if (event.kind != Event::Kind::kUntracked) {
    const auto found = ids_.find(event.value);
    if (found == ids_.end()) return;
    own = {.kind = event.kind, .value = found->second};
    if (event.kind != Event::Kind::kPin && event.kind != Event::Kind::kEvict) ids_.erase(found);
  } else {
    own = {.kind = event.kind, .bytes = event.bytes, .peaks = event.peaks};
  }
  trace_.push_back(std::move(own));
}

void Minimizer::end_step(double max_slowdown) {
  const engine::Trace trace = std::exchange(trace_, {});
  if (std::exchange(last_id_, 0) == 0 || trace.empty()) return;
  const engine::Bytes peak = engine::simulate(trace, {.policy = "lru"}).peak_bytes;
  const double slowdown = std::min(max_slowdown, kMostSimulatedSlowdown);
  const Likeness likeness{
      size_class(static_cast<double>(peak)), size_class(static_cast<double>(trace.front().bytes)),
      size_class(static_cast<double>(trace.size())), size_class(100 * slowdown)};
  engine::Bytes lowest = 0;
  if (const auto found = known_.find(likeness); found != known_.end()) {
    lowest = found->second;
  } else {
    const locking::Unlocked unlocked;
    lowest = engine::find_lowest_limit(peak, [&](engine::Bytes limit) {
      return engine::simulate(trace, {.limit = limit, .policy = "online", .max_slowdown = slowdown})
                 .status == engine::SimulationResult::Status::kOk;
    });
  }
  known_[likeness] = lowest;
  // With the margin that the search has tried, as the next step's times will differ.
  limits_ = {lowest + lowest / 50, limits_[0]};
}

}  // namespace dtr::runtime
