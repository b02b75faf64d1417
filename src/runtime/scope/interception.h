// The switches that decide, for one thread, whether operators come to the runtime and are recorded,
// and who runs its backward passes.
#pragma once

#include <atomic>
#include <memory>

namespace dtr::runtime {

void start_intercepting();
void stop_intercepting();

// How many dtr::Paused this thread has made that still exist. Any thread may end one.
const std::shared_ptr<std::atomic<int>>& pauses_of_this_thread();
bool is_paused();

// Until it stops intercepting, this thread runs its backward passes itself, and with them its
// replays. See Note [Convolution engines] for one reason.
void run_backward_on_this_thread();
// Renews that, as PyTorch's guards undo it when they end. Cheap.
void renew_backward_on_this_thread();

}  // namespace dtr::runtime
