// A stand-in for the CUDA runtime, the driver, cuBLAS and cuDNN, which poses as one H100.
//
// It is preloaded under a CUDA build of PyTorch, so all of PyTorch's host code is real: the caching
// allocator, streams, capture, autograd's device thread and the plan caches. Kernels do nothing and
// device memory is only address space, so no value is real.
//
// Time is modelled. Each launch has a cost, and a host that would wait moves the clock instead.
//
// Every function that is declared here, but for fail(), requires that the machine is locked.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <mutex>
#include <string>

namespace stand_in {

constexpr std::int64_t kMiB = 1 << 20;

// What tests can read. The atomic ones count calls that are too frequent to take the lock.
struct Counts {
  std::int64_t launches = 0;
  std::int64_t synchronizations = 0;
  std::int64_t mallocs = 0;
  std::int64_t failed_mallocs = 0;
  std::int64_t frees = 0;
  std::int64_t event_records = 0;
  std::int64_t event_queries = 0;
  std::int64_t stream_waits = 0;
  std::int64_t pool_queries = 0;
  std::int64_t capture_queries = 0;
  std::atomic<std::int64_t> device_gets = 0;
  std::atomic<std::int64_t> device_sets = 0;
  std::int64_t used_bytes = 520 * kMiB;  // By this process. Its context takes the first of them.
  double busy_nanos = 0;
  double skipped_nanos = 0;  // How far the modelled clock is ahead of the host's.
};

// What tests can set. cuda_stand_in.py describes each.
struct Settings {
  std::int64_t card_bytes = 81079 * kMiB;
  std::int64_t other_processes_bytes = 0;
  std::int64_t batch_norm_reserve_bytes = 0;
  bool convolution_workspaces = true;
  bool threads_disagree = false;
  bool flags_read_as = true;
  bool tracing = false;
};

struct Machine {
  Machine();

  std::mutex mutex;  // Guards these fields, and the state in every source of the stand-in.
  Counts counts;
  Settings settings;
  std::string trace;
};

// PyTorch calls in before static objects are made and after they are destroyed, so state is made
// on first use and never freed.
template <typename State>
State& lasting() {
  static auto* const state = new State;
  return *state;
}

inline Counts& counts() { return lasting<Machine>().counts; }
inline Settings& settings() { return lasting<Machine>().settings; }

// Locks the machine for as long as it exists.
class Locked {
  std::scoped_lock<std::mutex> guard_{lasting<Machine>().mutex};
};

// A handle for an object that has no state here, but must not be null.
template <typename Handle>
Handle stateless() {
  return reinterpret_cast<Handle>(&lasting<Machine>());
}

// machine.cpp
enum class Precision { kHalf, kSingle };
double now_nanos();
void skip_to(double nanos);
double memory_nanos(double bytes);
double compute_nanos(double operations, double bytes, Precision precision);
double host_link_nanos(double bytes);

// device.cpp
// Returns `error`, and keeps it for this thread's next cudaGetLastError().
cudaError_t fail(cudaError_t error);

// memory.cpp
bool is_device_memory(const void* address);
bool is_pinned_memory(const void* address);

// streams.cpp
struct Detail {
  const char* name;
  std::int64_t value;
};
// Queues work on a stream. Its line in a trace is `name`, the details and the stream's number.
void launch(cudaStream_t stream, double nanos, const char* name,
            std::initializer_list<Detail> details = {});
void wait_for_device();

// capture.cpp
// For the calls that are unsafe during a capture: whether one forbids them, and so is now invalid.
bool breaks_capture();

// What cuBLAS and cuDNN keep behind their handles.
struct LibraryHandle {
  cudaStream_t stream = nullptr;
};

inline cudaStream_t& stream_of(void* handle) { return static_cast<LibraryHandle*>(handle)->stream; }

}  // namespace stand_in
