// The switches that decide, for one thread, whether operators come to the runtime and are recorded.
#pragma once

#include <atomic>
#include <memory>

namespace dtr::runtime {

void start_intercepting();
void stop_intercepting();
// For our kernels: false once the last lingering scope has ended. This thread's operators then stop
// coming to them.
bool is_interception_needed();

// How many dtr::Paused this thread has made that still exist. Any thread may end one.
const std::shared_ptr<std::atomic<int>>& pauses_of_this_thread();
bool is_paused();

}  // namespace dtr::runtime
