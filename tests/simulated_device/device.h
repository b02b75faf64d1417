// A stand-in for a GPU: two PrivateUse1 devices over host memory.
//
// Kernels run at once on the calling thread, but the device keeps the books of an asynchronous one.
// Each stream has a vector clock, so a use of memory that no event orders is found on every run,
// and not only on an unlucky one. What would corrupt a real run is noted as a fault.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>
#include <c10/util/intrusive_ptr.h>

#include <array>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#define SIMULATED_API extern "C" __attribute__((visibility("default")))

namespace simulated {

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 2;
constexpr int kStreamsPerDevice = 4;

// For each stream, how many of its kernels are known to have finished.
using Clock = std::array<std::int64_t, std::size_t{kDevices} * kStreamsPerDevice>;

struct Machine {
  void fault(const std::string& text) { faults += text + "\n"; }

  std::recursive_mutex mutex;
  std::string faults;
  std::map<std::string, std::int64_t> numbers;  // Counters and settings, which tests reach by name.
  std::optional<c10::Stream> capturing;
};

// Locks the machine for as long as it exists.
class Locked {
 public:
  Machine* operator->() const { return &machine_; }

 private:
  static Machine& machine();

  Machine& machine_ = machine();
  std::lock_guard<std::recursive_mutex> guard_{machine_.mutex};
};

// streams.cpp
c10::DeviceIndex current_device();
c10::Stream current_stream(c10::DeviceIndex device);
std::size_t index_of(c10::Stream stream);
const Clock& clock_of(c10::Stream stream);
bool is_capturing();
void launch(c10::Stream stream, std::int64_t nanos);
void order(c10::Stream first, c10::Stream then);
void wait_on_host(c10::Stream stream);

// memory.cpp
c10::Allocator& allocator();
// Notes that the kernel last launched on `stream` uses this address. Throws if it is not allocated.
void touch(const void* address, c10::Stream stream, bool writes, const std::string& kernel);
void record_stream(const c10::DataPtr& data, c10::Stream stream);

// generator.cpp
// Advances the device's generator, or `given`, and returns a seed for one kernel's numbers.
std::uint64_t draw_seed(c10::DeviceIndex device, c10::intrusive_ptr_target* given);

}  // namespace simulated
