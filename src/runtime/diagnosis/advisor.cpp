#include "runtime/diagnosis/advisor.h"

#include <algorithm>
#include <cmath>

#include "engine/sizes.h"
#include "engine/splitter.h"
#include "runtime/scope/modules.h"

namespace dtr::runtime {
namespace {

constexpr double kResultsInUseAtOnce = 6;  // In a backward operator, with a replay for it.
constexpr double kBytesPerLogit = 16;      // A loss keeps several copies in float32.
constexpr double kTemporaries = 3;         // That an update such as Adam's makes for one weight.
constexpr double kShareKeptAgainstThrashing = 0.25;
constexpr double kShareThatShowsTheModel = 0.2;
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

Bytes round_up_neatly(Bytes bytes) { return (bytes / unit_of(bytes) + 1) * unit_of(bytes); }

// As a limit is written, such as "58MiB".
std::string spell(Bytes bytes) {
  for (const char* name : {"", "KiB", "MiB"}) {
    if (bytes % kUnit != 0) return std::to_string(bytes) + name;
    bytes /= kUnit;
  }
  return std::to_string(bytes) + "GiB";
}

Bytes to_bytes(double bytes) { return static_cast<Bytes>(std::min(bytes, 0x1p62)); }

// Each as a sentence, if it could bring the step under `most`.
std::string list_remedies(const Advisor::Needs& needs, const Advisor::Means& means, Bytes most) {
  const Settings& settings = means.settings;
  const bool offloads = settings.offloading.destination != nullptr;
  std::string text;
  if (needs.has_graph ? needs.thrashes : means.has_recomputed) {
    text +=
        " Run what needs no gradients, such as generation or a teacher, under dtr.paused(), so "
        "that it is never recomputed.";
  }
  if (!settings.offloading.covers_models && needs.of_model > most / 4 &&
      needs.least - needs.of_model < most) {
    const std::string destination = means.is_accelerator ? "\"host\"" : "folder";
    text += " Move weights, gradients and optimizer state away: dtr.budget(..., " +
            (offloads ? "" : "offload=" + destination + ", ") +
            "offload_model=True), or in place of that last option, dtr.offload(model) and "
            "dtr.offload(optimizer).";
  }
  const Bytes room = offloads ? most : most - needs.of_model;
  if (room > 0 && settings.exact && settings.tiles &&
      engine::Splitter::is_wide(needs.splittable, room)) {
    text += " Try exact=False, under which a product's result of " +
            engine::format_size(needs.splittable) +
            " need not be whole; the last bits may then differ from plain PyTorch's.";
  }
  if (room > 0) text += " Use a smaller batch.";
  return text.empty() ? " Train fewer of the weights, or a smaller model." : text;
}

}  // namespace

Advisor::Needs Advisor::estimate(const Snapshot& now, const Situation& situation) const {
  double weights = 0;
  double gradients = 0;
  double state = 0;
  double final_state = 0;
  double update_temporaries = 0;
  double staying = 0;
  double widest = 0;
  auto others = static_cast<double>(now.in_use);
  for (const auto& [origin, size] : now.items) {
    const auto bytes = static_cast<double>(size);
    if (origin.reason != Verdict::kBucket) others -= bytes;
    if (origin.kind == MemoryKind::kWeights) weights += bytes;
    if (origin.kind == MemoryKind::kOptimizerState) state += bytes;
    if (origin.kind == MemoryKind::kActivations && origin.reason != Verdict::kRecorded)
      staying += bytes;
    gradients += origin.gradients * bytes;
    final_state += origin.states * bytes;
    if (origin.states > 1) update_temporaries = std::max(update_temporaries, kTemporaries * bytes);
    widest = std::max<double>(widest, origin.rows);
  }
  state = std::max(state, final_state);
  const double resting = weights + std::max(others, 0.0) + state;
  const bool is_in_forward = situation.phase != StepTracker::Phase::kBackward;
  const bool has_graph = situation.phase == StepTracker::Phase::kForward || !is_in_forward;
  // With exact=False, neither the logits nor any other wide result need be whole.
  const Bytes largest_whole = situation.settings.exact
                                  ? largest_result_
                                  : std::min(largest_result_, situation.settings.limit / 8);
  const auto largest =
      static_cast<double>(std::max(largest_whole, situation.is_of_update ? 0 : situation.request));
  const double logits = situation.settings.exact ? static_cast<double>(most_rows_) * widest : 0;
  const double working =
      std::max(largest == logits * sizeof(float) ? 0 : kResultsInUseAtOnce * largest,
               kBytesPerLogit * logits);
  // A model's first few results, such as a mask, say nothing of what its layers will make.
  const auto in_whole_pass = [&](double so_far, double results_made_once) {
    const double once = std::min(so_far, results_made_once * largest);
    return once + (so_far - once) / share_done(is_in_forward);
  };
  // Of n equal results, keeping a multiple of sqrt(n) needs about one more forward pass.
  const double evictable = in_whole_pass(static_cast<double>(situation.recomputable), 0);
  const double activations =
      in_whole_pass(staying, kResultsInUseAtOnce) +
      std::min(kShareKeptAgainstThrashing * evictable, 2 * std::sqrt(evictable * largest));
  const auto limit = static_cast<double>(situation.settings.limit);
  const double needed_now =
      std::max(static_cast<double>(now.in_use) + static_cast<double>(situation.request), limit);
  const bool has_been_tried = situation.settings.limit == last_suggestion_;
  // Later layers may make far larger results than any so far.
  const bool is_early = share_done(is_in_forward) < kShareThatShowsTheModel;
  const double likely =
      std::max(resting + gradients +
                   std::max((is_early ? 2 : 1) * (working + activations), update_temporaries),
               needed_now + std::max(needed_now - resting - gradients, needed_now / 10) *
                                (has_been_tried ? 1 : 0.25));
  return {.least = to_bytes(needed_now),
          .likely = to_bytes(likely),
          .of_model = to_bytes(weights + gradients + state),
          .splittable = situation.is_of_update ? 0 : largest_product_,
          .thrashes = situation.request == 0,
          .has_graph = has_graph,
          .is_guess = is_early};
}

Advisor::Advice Advisor::advise(const Needs& needs, const Means& means) {
  const Bytes wanted = round_up_neatly(std::max(needs.likely, needs.least));
  const Bytes all = means.capacity / unit_of(means.capacity) * unit_of(means.capacity);
  const Bytes least =
      std::max(needs.least, means.settings.offloading.destination ? 0 : needs.of_model);
  if (wanted > all && (least >= all || means.settings.limit >= all - all / 16)) {
    return {.text = "No higher limit would do, as the device has room for only " +
                    engine::format_size(means.capacity) + "." +
                    list_remedies(needs, means, means.capacity)};
  }
  last_suggestion_ = std::min(wanted, all);
  const char* promise = wanted > all     ? "is all that the device has room for"
                        : needs.is_guess ? "is a guess from the first layers"
                                         : "should be enough";
  return {last_suggestion_, "Raise the limit to \"" + spell(last_suggestion_) + "\", which " +
                                promise +
                                ", or let the limit \"min\" find the least. Or keep this limit:" +
                                list_remedies(needs, means, means.settings.limit)};
}

}  // namespace dtr::runtime
