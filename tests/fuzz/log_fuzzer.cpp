// Any bytes must give a LogError, or a log that simulates and plots without a fault.
#include <cstdint>
#include <cstdlib>
#include <sstream>

#include "engine/policies/registry.h"
#include "simulator/report.h"
#include "simulator/timeline.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace dtr;
  constexpr double kMaxSlowdown = 3;
  std::istringstream stream(std::string(data, data + size));
  try {
    const simulator::Workload workload("fuzz", logger::read_log(stream, "fuzz"));
    const std::string_view policy = engine::policies()[size % engine::policies().size()].name;
    const simulator::Budget budget("80%");
    const simulator::Timeline limited(workload, budget, policy, kMaxSlowdown);
    // The page costs a hundred times what the rest does.
    if (size % 61 != 0) return 0;
    const simulator::Curve curve = {limited.outcome()};
    const std::string page = simulator::render_report({&curve, 1}, curve[0], budget, kMaxSlowdown);
    if (page.find("<script") != std::string::npos) std::abort();
  } catch (const logger::LogError&) {
    return 0;
  }
  return 0;
}
