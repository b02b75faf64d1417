// The card's memory, for each of PyTorch's allocators, and pinned memory on the host.
//
// Device memory is address space that nothing may touch: it takes no RAM, and a host that reads a
// device pointer crashes, as it would on a real card.
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <map>

#include "machine.h"

using namespace stand_in;

namespace {

constexpr std::size_t kPageBytes = 2 * kMiB;
constexpr std::size_t kPoolUnitBytes = 512;
constexpr std::size_t kHostPageBytes = 4096;

using Ranges = std::map<const char*, std::size_t>;  // The size of each, by its start.

struct Memory {
  Ranges device;
  Ranges pinned;
  std::size_t pool_bytes = 0;  // cudaMallocAsync's pool, which keeps nothing that is freed.
  std::size_t pool_peak_bytes = 0;
};

Memory& memory() { return lasting<Memory>(); }

std::size_t round_up(std::size_t bytes, std::size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

bool contains(const Ranges& ranges, const void* address) {
  const auto* byte = static_cast<const char*>(address);
  const auto after = ranges.upper_bound(byte);
  return after != ranges.begin() && byte < std::prev(after)->first + std::prev(after)->second;
}

std::size_t free_bytes() {
  const std::int64_t taken = counts().used_bytes + settings().other_processes_bytes;
  return std::max<std::int64_t>(0, settings().card_bytes - taken);
}

bool take_from_card(std::size_t bytes) {
  if (bytes > free_bytes()) {
    ++counts().failed_mallocs;
    return false;
  }
  counts().used_bytes += static_cast<std::int64_t>(bytes);
  return true;
}

void return_to_card(std::size_t bytes) { counts().used_bytes -= static_cast<std::int64_t>(bytes); }

// Returns addresses that start on a page of the card's, or null.
void* reserve_addresses(std::size_t bytes) {
  const std::size_t kept = round_up(bytes, kPageBytes);
  void* mapped = mmap(nullptr, kept + kPageBytes, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const auto address = reinterpret_cast<std::uintptr_t>(mapped);
  const std::size_t skipped = round_up(address, kPageBytes) - address;
  char* start = static_cast<char*>(mapped) + skipped;
  if (skipped) munmap(mapped, skipped);
  munmap(start + kept, kPageBytes - skipped);
  memory().device[start] = bytes;
  return start;
}

// Returns the size that was reserved at `start`, if any.
std::size_t release_addresses(void* start) {
  const auto range = memory().device.extract(static_cast<char*>(start));
  if (!range) return 0;
  munmap(start, round_up(range.mapped(), kPageBytes));
  return range.mapped();
}

cudaError_t allocate(void** start, std::size_t bytes) {
  *start = nullptr;
  if (bytes == 0) return cudaSuccess;
  if (!take_from_card(bytes)) return fail(cudaErrorMemoryAllocation);
  *start = reserve_addresses(bytes);
  if (*start) return cudaSuccess;
  return_to_card(bytes);
  return fail(cudaErrorMemoryAllocation);
}

}  // namespace

bool stand_in::is_device_memory(const void* address) { return contains(memory().device, address); }

bool stand_in::is_pinned_memory(const void* address) { return contains(memory().pinned, address); }

extern "C" {

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  const Locked locked;
  *free = free_bytes();
  *total = settings().card_bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** start, std::size_t bytes) {
  const Locked locked;
  if (breaks_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  ++counts().mallocs;
  return allocate(start, round_up(bytes, kPageBytes));
}

// It waits for the device, which is what makes a flush of PyTorch's cache slow.
cudaError_t cudaFree(void* start) {
  if (!start) return cudaSuccess;
  const Locked locked;
  ++counts().frees;
  wait_for_device();
  return_to_card(release_addresses(start));
  return cudaSuccess;
}

CUresult cuMemAlloc(CUdeviceptr* start, std::size_t bytes) {
  return static_cast<CUresult>(cudaMalloc(reinterpret_cast<void**>(start), bytes));
}

CUresult cuMemFree(CUdeviceptr start) {
  return static_cast<CUresult>(cudaFree(std::bit_cast<void*>(start)));
}

// Expandable segments reserve addresses first, and take pages from the card as they grow.
CUresult cuMemAddressReserve(CUdeviceptr* start, std::size_t bytes, std::size_t, CUdeviceptr,
                             unsigned long long) {
  const Locked locked;
  *start = reinterpret_cast<CUdeviceptr>(reserve_addresses(bytes));
  return *start ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr start, std::size_t) {
  const Locked locked;
  release_addresses(std::bit_cast<void*>(start));
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(std::size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  *bytes = kPageBytes;
  return CUDA_SUCCESS;
}

// The handle of some pages is their size, which is all that releasing them needs.
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t bytes,
                     const CUmemAllocationProp*, unsigned long long) {
  const Locked locked;
  ++counts().mallocs;
  if (!take_from_card(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  const Locked locked;
  ++counts().frees;
  return_to_card(handle);
  return CUDA_SUCCESS;
}

cudaError_t cudaMallocAsync(void** start, std::size_t bytes, cudaStream_t) {
  const Locked locked;
  const std::size_t rounded = round_up(bytes, kPoolUnitBytes);
  if (const cudaError_t error = allocate(start, rounded); error != cudaSuccess) return error;
  memory().pool_bytes += rounded;
  memory().pool_peak_bytes = std::max(memory().pool_peak_bytes, memory().pool_bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* start, cudaStream_t) {
  const Locked locked;
  const std::size_t bytes = release_addresses(start);
  memory().pool_bytes -= bytes;
  return_to_card(bytes);
  return cudaSuccess;
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t, cudaMemPoolAttr which, void* value) {
  const Locked locked;
  ++counts().pool_queries;
  const bool peak = which == cudaMemPoolAttrUsedMemHigh || which == cudaMemPoolAttrReservedMemHigh;
  *static_cast<std::uint64_t*>(value) = peak ? memory().pool_peak_bytes : memory().pool_bytes;
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr which, void*) {
  const Locked locked;
  if (which == cudaMemPoolAttrUsedMemHigh) memory().pool_peak_bytes = memory().pool_bytes;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetGraphMemAttribute(int, cudaGraphMemAttributeType, void* value) {
  const Locked locked;
  ++counts().pool_queries;
  *static_cast<std::uint64_t*>(value) = 0;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** start, std::size_t bytes, unsigned) {
  *start = std::aligned_alloc(kHostPageBytes, round_up(bytes, kHostPageBytes));
  if (!*start) return fail(cudaErrorMemoryAllocation);
  const Locked locked;
  memory().pinned[static_cast<char*>(*start)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** start, std::size_t bytes) {
  return cudaHostAlloc(start, bytes, cudaHostAllocDefault);
}

cudaError_t cudaFreeHost(void* start) {
  const Locked locked;
  memory().pinned.erase(static_cast<char*>(start));
  std::free(start);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  const Locked locked;
  *attributes = {.type = cudaMemoryTypeUnregistered, .devicePointer = const_cast<void*>(address)};
  if (is_device_memory(address)) attributes->type = cudaMemoryTypeDevice;
  if (is_pinned_memory(address)) attributes->type = cudaMemoryTypeHost;
  return cudaSuccess;
}

// Triton's launcher asks this for the device pointer of each argument, and for nothing else.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
  const Locked locked;
  if (!is_device_memory(std::bit_cast<void*>(address))) return CUDA_ERROR_INVALID_VALUE;
  *static_cast<CUdeviceptr*>(value) = address;
  return CUDA_SUCCESS;
}

}  // extern "C"
