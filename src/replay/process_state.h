#pragma once

namespace dtr::replay {

// Held by a replay that changes what all threads share: PyTorch's settings, or a default generator.
// Two such replays at once would each run with, and put back, the other's state. Re-entrant.
class ProcessStateLock {
 public:
  // Throws if the replay that has it does nothing for long, as it may be waiting for this thread.
  ProcessStateLock();
  ProcessStateLock(const ProcessStateLock&) = delete;
  ProcessStateLock& operator=(const ProcessStateLock&) = delete;
  ~ProcessStateLock();

  // Whether some thread holds it, so that the state may not be the program's own.
  static bool is_taken();
};

// For a forked child, where the parent's other threads do not exist, OpenMP's workers among them.
void note_forked_child();
bool is_forked_child();

}  // namespace dtr::replay
