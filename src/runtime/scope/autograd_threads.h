// Lets autograd's threads finish before the interpreter exits.
//
// An accelerator's backward pass runs on a thread of autograd's, which may still be freeing the
// pass after backward() has returned. That needs the GIL, and asking for it while the interpreter
// exits aborts the process.
#pragma once

#include <c10/core/Device.h>

namespace dtr::runtime {

void note_backward_on(c10::Device accelerator);
// Returns when the thread of each noted accelerator has freed all passes that have ended. Gives up
// after some seconds, as a daemon thread's pass may never end.
// REQUIRES: neither the lock nor the GIL is held.
void wait_for_autograd_threads();

}  // namespace dtr::runtime
