#include "device/metered_device.h"

namespace dtr::device {
namespace {

// Past this, later highs replace the last, so that a program which nobody reads stays flat.
constexpr std::size_t kMaxHighs = 256;

}  // namespace

void MeteredDevice::set_gate(Gate* gate, Bytes limit) {
  const std::scoped_lock lock(mutex_);
  gate_ = gate;
  limit_ = limit;
}

void MeteredDevice::add(Bytes bytes) {
  std::unique_lock lock(mutex_);
  // A loop, because another thread may take the room that the gate made.
  for (bool checked = true; checked && bytes_in_use() > limit_ - bytes && gate_ != nullptr;) {
    Gate& gate = *gate_;
    lock.unlock();
    checked = gate.admit(bytes);
    lock.lock();
  }
  in_use_.store(bytes_in_use() + bytes, std::memory_order_relaxed);
  peak_ = std::max(peak_, bytes_in_use());
  grow(bytes);
  if (growth_ > (highs_.empty() ? 0 : highs_.back())) {
    if (highs_.size() == kMaxHighs) highs_.pop_back();
    highs_.push_back(growth_);
  }
}

void MeteredDevice::remove(Bytes bytes) {
  const std::scoped_lock lock(mutex_);
  in_use_.store(bytes_in_use() - bytes, std::memory_order_relaxed);
  grow(-bytes);
}

void MeteredDevice::grow(Bytes bytes) {
  growth_ += bytes;
  changed_.store(true, std::memory_order_relaxed);
}

Bytes MeteredDevice::read(Interval /*interval*/, std::vector<Bytes>& highs) {
  highs.clear();
  if (!changed_.load(std::memory_order_relaxed)) return bytes_in_use();
  const std::scoped_lock lock(mutex_);
  changed_.store(false, std::memory_order_relaxed);
  highs.swap(highs_);
  growth_ = 0;
  return bytes_in_use();
}

void MeteredDevice::discount(Bytes bytes) {
  const std::scoped_lock lock(mutex_);
  grow(bytes);
}

Bytes MeteredDevice::take_peak() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(peak_, bytes_in_use());
}

}  // namespace dtr::device
