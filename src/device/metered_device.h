#pragma once

#include <atomic>
#include <mutex>

#include "device/device.h"

namespace dtr::device {

// Counts a device's bytes. Every allocation passes through it first, which makes the limit exact.
// Thread-safe.
class MeteredDevice : public Device {
 public:
  // An accelerator's allocator frees without telling us, so there the count is read from it.
  enum class Frees : std::uint8_t { kReported, kUnseen };

  // Holds room under the limit for an allocation that is about to be tried.
  class Claim {
   public:
    // Asks the gate if `most` bytes do not fit. The allocation takes at least `least`.
    Claim(MeteredDevice& device, Bytes least, Bytes most);
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim();

    // The allocation has succeeded.
    void commit();

   private:
    MeteredDevice& device_;
    Bytes least_;
    Bytes bytes_;  // Claimed; 0 once committed.
    bool asked_gate_ = false;
  };

  MeteredDevice(c10::Device id, Frees frees) : Device(id), frees_(frees) {}

  void set_gate(Gate* gate, Bytes limit, Bytes promised) final;
  bool take_overshoot() final { return overshot_ && overshot_.exchange(false); }
  Bytes bytes_in_use() final;
  Bytes read(std::vector<Bytes>& highs) final;
  void discount(Bytes bytes) final;
  Bytes take_high() final {
    const Bytes high = high_.load(std::memory_order_relaxed);
    high_.store(0, std::memory_order_relaxed);
    return high;
  }
  void take_figures(Stats& stats) override;

  // For bytes that exist already. May ask the gate.
  void add(Bytes bytes) { Claim(*this, bytes, bytes).commit(); }
  void remove(Bytes bytes);

 protected:
  // The allocator's own count, with Frees::kUnseen.
  virtual Bytes count_elsewhere() { return count_; }
  // What the limit leaves, beyond all claims.
  Bytes room() const { return limit_ - count_ - claimed_; }
  void recount(const std::scoped_lock<std::mutex>& /*of_mutex*/);

  std::mutex mutex_;

 private:
  void change_count(Bytes bytes);

  const Frees frees_;
  // With Frees::kUnseen the true count may be lower. Changed under mutex_.
  std::atomic<Bytes> count_ = 0;
  std::atomic<Bytes> claimed_ = 0;
  std::atomic<bool> changed_ = false;  // Since the last reading.
  std::atomic<Gate*> gate_ = nullptr;
  std::atomic<Bytes> limit_ = engine::kNoLimit;
  std::atomic<Bytes> promised_ = engine::kNoLimit;
  std::atomic<bool> overshot_ = false;
  std::atomic<Bytes> high_ = 0;
  Bytes peak_ = 0;
  Bytes growth_ = 0;
  std::vector<Bytes> highs_;
};

}  // namespace dtr::device
