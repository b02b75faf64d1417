// What cuda_stand_in.py calls.
#include <map>
#include <string_view>
#include <utility>

#include "machine.h"

using namespace stand_in;

extern "C" {

// Returns -1 for an unknown name.
std::int64_t stand_in_count(const char* name) {
  const Locked locked;
  const Counts& all = counts();
  const std::map<std::string_view, std::int64_t> by_name = {
      {"launches", all.launches},
      {"synchronizations", all.synchronizations},
      {"mallocs", all.mallocs},
      {"failed_mallocs", all.failed_mallocs},
      {"frees", all.frees},
      {"event_records", all.event_records},
      {"event_queries", all.event_queries},
      {"stream_waits", all.stream_waits},
      {"pool_queries", all.pool_queries},
      {"capture_queries", all.capture_queries},
      {"device_gets", all.device_gets.load()},
      {"device_sets", all.device_sets.load()},
      {"used_bytes", all.used_bytes},
      {"card_bytes", settings().card_bytes},
      {"busy_nanos", static_cast<std::int64_t>(all.busy_nanos)},
      {"skipped_nanos", static_cast<std::int64_t>(all.skipped_nanos)},
      {"now_nanos", static_cast<std::int64_t>(now_nanos())},
  };
  const auto found = by_name.find(name);
  return found == by_name.end() ? -1 : found->second;
}

// Returns false for an unknown name.
bool stand_in_set(const char* name, std::int64_t value) {
  const Locked locked;
  const auto assign = [&](std::string_view known, auto& setting) {
    if (known == name) setting = value;
    return known == name;
  };
  Settings& all = settings();
  return assign("card_bytes", all.card_bytes) ||
         assign("other_processes_bytes", all.other_processes_bytes) ||
         assign("batch_norm_reserve_bytes", all.batch_norm_reserve_bytes) ||
         assign("convolution_workspaces", all.convolution_workspaces) ||
         assign("threads_disagree", all.threads_disagree) ||
         assign("flags_read_as", all.flags_read_as) || assign("tracing", all.tracing);
}

// The text lasts until this thread's next call.
const char* stand_in_take_trace() {
  const Locked locked;
  thread_local std::string taken;
  taken = std::exchange(lasting<Machine>().trace, {});
  return taken.c_str();
}

}  // extern "C"
