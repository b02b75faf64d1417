#include "runtime/advisor.h"

#include <cmath>

#include "runtime/modules.h"

namespace dtr::runtime {
namespace {

constexpr double kResultsInUseAtOnce = 6;  // In a backward operator, with a replay for it.
constexpr double kBytesPerLogit = 16;      // A loss keeps several copies in float32.
constexpr double kShareKeptAgainstThrashing = 0.25;
constexpr Bytes kUnit = 1024;

Bytes unit_of(Bytes bytes) {
  Bytes unit = 1;
  while (bytes >= 16 * kUnit * unit && unit < kUnit * kUnit * kUnit) unit *= kUnit;
  return unit;
}

// Of the model's forward pass.
double share_done(bool is_in_forward) {
  const ModulePosition& position = this_threads_module();
  if (!is_in_forward || position.label.empty() || position.calls >= position.modules) return 1;
  return static_cast<double>(position.calls) / position.modules;
}

}  // namespace

Bytes Advisor::suggest_limit(const Snapshot& now, const Refusal& refusal) {
  double weights = 0;
  double gradients = 0;
  double state = 0;
  double final_state = 0;
  double staying = 0;
  double widest = 0;
  auto others = static_cast<double>(now.in_use);
  for (const auto& [origin, size] : now.items) {
    const auto bytes = static_cast<double>(size);
    others -= bytes;
    if (origin.kind == Kind::kWeights) weights += bytes;
    if (origin.kind == Kind::kOptimizerState) state += bytes;
    if (origin.kind == Kind::kActivations && origin.reason != Verdict::kRecorded) staying += bytes;
    gradients += origin.gradients * bytes;
    final_state += origin.states * bytes;
    widest = std::max<double>(widest, origin.rows);
  }
  const double resting = weights + std::max(others, 0.0) + std::max(state, final_state);
  const double working = std::max(
      kResultsInUseAtOnce * static_cast<double>(std::max(largest_result_, refusal.request)),
      kBytesPerLogit * static_cast<double>(most_rows_) * widest);
  const double activations =
      staying + kShareKeptAgainstThrashing * static_cast<double>(refusal.recomputable);
  const auto limit = static_cast<double>(refusal.limit);
  const double needed_now =
      std::max(static_cast<double>(now.in_use) + static_cast<double>(refusal.request), limit);
  const bool has_been_tried = refusal.limit == last_suggestion_;
  const double estimate = std::max(
      resting + gradients + working + activations / share_done(refusal.is_in_forward),
      needed_now + std::max(needed_now - resting, needed_now / 10) * (has_been_tried ? 1 : 0.25));

  const auto bytes = static_cast<Bytes>(std::min(estimate, 0x1p62));
  const Bytes unit = unit_of(bytes);
  return last_suggestion_ = (bytes / unit + 1) * unit;
}

std::string spell_suggestion(Bytes bytes) {
  for (const char* name : {"", "KiB", "MiB"}) {
    if (bytes % kUnit != 0) return std::to_string(bytes) + name;
    bytes /= kUnit;
  }
  return std::to_string(bytes) + "GiB";
}

}  // namespace dtr::runtime
