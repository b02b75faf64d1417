#include "device/device.h"

namespace dtr::device {
namespace {

// Past this, later highs replace the last, so that a program which nobody reads stays flat.
constexpr std::size_t kMaxHighs = 256;

}  // namespace

Device::Claim::Claim(Device& device, Bytes least, Bytes most)
    : device_(device), least_(least), bytes_(most) {
  // A loop, because another thread may take the room that the gate made.
  while (device.claimed_.fetch_add(most) + device.count_ > device.limit_ - most) {
    device.claimed_ -= most;
    asked_gate_ = true;
    const auto lock = device.lock_for_allocation();
    if (lock && device.gate_.load()->admit(*lock, least, most)) continue;
    device.claimed_ += most;
    break;
  }
}

Device::Claim::~Claim() {
  if (bytes_ == 0) return;
  device_.claimed_ -= bytes_;
  if (!asked_gate_) return;
  if (const auto lock = device_.lock_for_allocation())
    device_.gate_.load()->withdraw(*lock, least_);
}

void Device::Claim::commit() {
  const std::scoped_lock lock(device_.mutex_);
  if (device_.frees_ == Frees::kReported) device_.change_count(bytes_);
  device_.recount(lock);
  if (device_.count_ > device_.promised_) device_.overshot_ = true;
  if (device_.growth_ > (device_.highs_.empty() ? 0 : device_.highs_.back())) {
    if (device_.highs_.size() == kMaxHighs) device_.highs_.pop_back();
    device_.highs_.push_back(device_.growth_);
  }
  device_.claimed_ -= std::exchange(bytes_, 0);
}

void Device::Claim::commit_cached() {
  // Read first, because a recount on another thread raises the count before it lowers the claims.
  const Bytes claimed = device_.claimed_;
  if (claimed + device_.count_ >= std::min<Bytes>(device_.least_high_, device_.promised_))
    return commit();
  device_.uncounted_ += std::exchange(bytes_, 0);
}

void Device::set_gate(Gate* gate, Bytes limit, Bytes promised) {
  gate_ = gate;
  limit_ = limit;
  if (promised_.exchange(promised) != promised) overshot_ = false;
}

Bytes Device::bytes_in_use() {
  if (frees_ == Frees::kUnseen) {
    const std::scoped_lock lock(mutex_);
    recount(lock);
  }
  return count_ + claimed_;
}

void Device::remove(Bytes bytes) {
  const std::scoped_lock lock(mutex_);
  change_count(-bytes);
}

void Device::recount(const std::scoped_lock<std::mutex>& /*of_mutex*/) {
  if (frees_ == Frees::kReported) return;
  const Bytes uncounted = uncounted_ != 0 ? uncounted_.exchange(0) : 0;
  if (const auto count = count_elsewhere()) change_count(*count - count_);
  if (uncounted != 0) claimed_ -= uncounted;
}

void Device::change_count(Bytes bytes) {
  const Bytes count = count_.load(std::memory_order_relaxed) + bytes;
  count_.store(count, std::memory_order_relaxed);
  peak_ = std::max(peak_, count);
  if (bytes > 0 && count > high_.load(std::memory_order_relaxed)) {
    high_.store(count, std::memory_order_relaxed);
  }
  growth_ += bytes;
  changed_.store(true, std::memory_order_relaxed);
}

Bytes Device::read(std::vector<Bytes>& highs) {
  highs.clear();
  ignore_highs_below(0);
  if (frees_ == Frees::kReported && !changed_.load(std::memory_order_relaxed)) return count_;
  const std::scoped_lock lock(mutex_);
  recount(lock);
  changed_.store(false, std::memory_order_relaxed);
  highs.swap(highs_);
  growth_ = 0;
  return count_;
}

void Device::discount(Bytes bytes) {
  const std::scoped_lock lock(mutex_);
  growth_ += bytes;
  changed_.store(true, std::memory_order_relaxed);
}

void Device::take_figures(Stats& stats) {
  const std::scoped_lock lock(mutex_);
  recount(lock);
  stats.peak_bytes = std::exchange(peak_, count_);
}

}  // namespace dtr::device
