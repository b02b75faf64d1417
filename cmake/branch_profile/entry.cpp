// What count_branches.py calls in place of the Python package, which is not built by then.
#include <dtr/dtr.h>

namespace {

std::unique_ptr<dtr::Budget> budget;

}  // namespace

// Not strict, as a busy machine can make a step look like thrashing.
extern "C" DTR_API void open_budget(std::int64_t limit) {
  budget = std::make_unique<dtr::Budget>(limit, dtr::Options{.device = c10::kCPU, .strict = false});
}

// Returns the peak.
extern "C" DTR_API std::int64_t close_budget() {
  return std::exchange(budget, nullptr)->stats().peak_bytes;
}
