#include "runtime/verdict.h"

#include <algorithm>
#include <vector>

#include "engine/sizes.h"

namespace dtr::runtime {
namespace {

// docs/limits.md explains each of these to users.
constexpr auto kDescriptions = std::to_array<std::string_view>({
    "recorded",
    "after the budget",
    "paused",
    "graph capture",
    "gradient",
    "optimizer update",
    "tuned convolution",
    "shares storages",
    "hidden state or resizing",
    "custom operator",
    "opaque argument",
    "not reproducible",
    "below min_bytes",
    "special tensor",
    "argument on another device",
    "input written by a graph",
    "writes a plain tensor",
    "shared input",
    "no room to copy an input",
    "kernel short of memory",
    "resized argument",
    "input written meanwhile",
});
static_assert(kDescriptions.size() == VerdictTally::kVerdicts);

}  // namespace

std::string_view describe(Verdict verdict) {
  return kDescriptions[static_cast<std::size_t>(verdict)];
}

std::string VerdictTally::summarize() const {
  std::vector<std::pair<engine::Bytes, Verdict>> amounts;
  for (std::size_t i = 0; i < kVerdicts; ++i) {
    const auto verdict = static_cast<Verdict>(i);
    const bool is_usual = verdict == Verdict::kRecorded || verdict == Verdict::kGradient ||
                          verdict == Verdict::kUpdate;
    if (bytes_[i] > 0 && !is_usual) amounts.emplace_back(bytes_[i], verdict);
  }
  std::ranges::sort(amounts, std::greater<>());
  constexpr std::size_t kMostShown = 3;
  amounts.resize(std::min(amounts.size(), kMostShown));
  std::string text;
  for (const auto& [bytes, verdict] : amounts) {
    text += (text.empty() ? "" : ", ") + engine::format_size(bytes) + " (" +
            std::string(describe(verdict)) + ")";
  }
  return text;
}

}  // namespace dtr::runtime
