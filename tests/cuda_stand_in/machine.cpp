// The clock and the cost model: a kernel is as slow as its arithmetic or its memory traffic.
#include "machine.h"

#include <algorithm>
#include <cstdlib>
#include <ctime>

namespace stand_in {
namespace {

// Per nanosecond.
constexpr double kHalfOperations = 650e3;
constexpr double kSingleOperations = 45e3;
constexpr double kMemoryBytes = 2700;
constexpr double kHostLinkBytes = 25;

std::int64_t number_in_environment(const char* name, std::int64_t otherwise) {
  const char* text = std::getenv(name);
  return text ? std::strtoll(text, nullptr, 10) : otherwise;
}

}  // namespace

Machine::Machine() {
  settings.card_bytes =
      number_in_environment("DTR_STAND_IN_CARD_MIB", settings.card_bytes / kMiB) * kMiB;
}

double now_nanos() {
  static const clockid_t host_clock = number_in_environment("DTR_STAND_IN_CPU_CLOCK", 0)
                                          ? CLOCK_PROCESS_CPUTIME_ID
                                          : CLOCK_MONOTONIC;
  timespec time{};
  clock_gettime(host_clock, &time);
  return static_cast<double>(time.tv_sec * 1'000'000'000 + time.tv_nsec) + counts().skipped_nanos;
}

void skip_to(double nanos) { counts().skipped_nanos += std::max(0.0, nanos - now_nanos()); }

double memory_nanos(double bytes) { return bytes / kMemoryBytes; }

double compute_nanos(double operations, double bytes, Precision precision) {
  const double rate = precision == Precision::kHalf ? kHalfOperations : kSingleOperations;
  return std::max(operations / rate, memory_nanos(bytes));
}

double host_link_nanos(double bytes) { return bytes / kHostLinkBytes; }

}  // namespace stand_in
