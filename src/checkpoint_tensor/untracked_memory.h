#pragma once

#include <vector>

#include "device/device.h"
#include "engine/engine.h"

namespace dtr::checkpoint_tensor {

// Tells the engine how the memory outside it moves between its events. With that, a trace holds
// every allocation that can cause an eviction, and a simulation evicts what the run evicted.
class UntrackedMemory {
 public:
  using Bytes = engine::Bytes;

  UntrackedMemory(engine::Engine& engine, device::Device& device)
      : engine_(engine), device_(device) {}

  // To be called before each engine event.
  void report() {
    if (engine_.is_traced()) report_even_untraced();
  }

  // To be called before a trace may begin. Without one, nothing else reads the device.
  void report_even_untraced() {
    const Bytes before = level_;
    read(highs_);
    if (highs_.empty() && level_ == reported_) return;
    for (Bytes& high : highs_) high += before;
    reported_ = level_;
    engine_.note_untracked(highs_, level_);
  }

  // Passes over allocations that are no part of the trace: those of replays.
  void skip() { read_kernel(highs_); }

  // Takes the allocations of the kernel that has just run.
  void read_kernel(std::vector<Bytes>& highs) {
    if (engine_.is_traced()) read(highs);
  }

  // The engine has freed these bytes, which is no part of the trace either.
  void discount(Bytes bytes) {
    if (engine_.is_traced()) device_.discount(bytes);
  }

  // The engine has taken in these bytes, or with a negative number given them up.
  void note_tracked(Bytes bytes) {
    level_ -= bytes;
    if (bytes < 0) reported_ -= bytes;
  }

  void report_next_time() { reported_ = -1; }

  // As of the last reading.
  Bytes level() const { return level_; }

 private:
  void read(std::vector<Bytes>& highs) { level_ = device_.read(highs) - engine_.resident_bytes(); }

  engine::Engine& engine_;
  device::Device& device_;
  Bytes level_ = 0;
  Bytes reported_ = 0;
  std::vector<Bytes> highs_;
};

}  // namespace dtr::checkpoint_tensor
