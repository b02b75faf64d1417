#pragma once

#include <atomic>
#include <mutex>

#include "device/device.h"

namespace dtr::device {

// A device whose every allocation passes through us, which makes its limit exact.
class MeteredDevice : public Device {
 public:
  using Device::Device;

  bool announces_allocations() const final { return true; }
  void set_gate(Gate* gate, Bytes limit) final;
  Bytes bytes_in_use() final { return in_use_.load(std::memory_order_relaxed); }
  Bytes read(Interval interval, std::vector<Bytes>& highs) final;
  void discount(Bytes bytes) final;
  Bytes take_peak() final;

  // Counts bytes that are about to be allocated, asking the gate if they do not fit. Thread-safe.
  void add(Bytes bytes);
  void remove(Bytes bytes);

 protected:
  std::mutex mutex_;

 private:
  void grow(Bytes bytes);

  std::atomic<Bytes> in_use_ = 0;
  std::atomic<bool> changed_ = false;  // Since the last reading.
  Gate* gate_ = nullptr;
  Bytes limit_ = engine::kNoLimit;
  Bytes peak_ = 0;
  Bytes growth_ = 0;
  std::vector<Bytes> highs_;
};

}  // namespace dtr::device
