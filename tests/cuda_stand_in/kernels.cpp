// Kernels, whether nvcc registered them or Triton and NVRTC loaded them. None is ever run.
#include <set>
#include <unordered_map>

#include "machine.h"

using namespace stand_in;

namespace {

// A kernel is taken to be bound by memory, with this much traffic for each of its threads.
constexpr double kBytesPerThread = 48;
constexpr int kMostThreadsPerBlock = 1024;
constexpr int kRegistersPerThread = 32;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kArchitecture = 90;

struct Kernels {
  std::unordered_map<const void*, const char*> names;
  std::set<std::string> loaded;  // The handle of a loaded kernel is the address of its name.
};

// What stands between <<< and >>>.
struct Configuration {
  dim3 grid;
  dim3 block;
  std::size_t shared_bytes = 0;
  cudaStream_t stream = nullptr;
};

thread_local Configuration pushed_configuration;

std::int64_t volume(dim3 size) { return std::int64_t{size.x} * size.y * size.z; }

const char* name_of(const void* kernel) {
  const auto& names = lasting<Kernels>().names;
  const auto found = names.find(kernel);
  return found == names.end() ? "unknown kernel" : found->second;
}

cudaError_t launch_kernel(const void* kernel, dim3 grid, dim3 block, cudaStream_t stream) {
  const std::int64_t blocks = volume(grid);
  const std::int64_t threads = volume(block);
  if (blocks == 0) return fail(cudaErrorInvalidConfiguration);
  const Locked locked;
  launch(stream, memory_nanos(static_cast<double>(blocks * threads) * kBytesPerThread),
         settings().tracing ? name_of(kernel) : "", {{"blocks", blocks}, {"threads", threads}});
  return cudaSuccess;
}

}  // namespace

extern "C" {

// NOLINTBEGIN(bugprone-reserved-identifier): the code that nvcc generates calls these.
void** __cudaRegisterFatBinary(void*) { return stateless<void**>(); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**, char*, char*, const char*, int, std::size_t, int, int) {}

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name, int, uint3*,
                            uint3*, dim3*, dim3*, int*) {
  const Locked locked;
  lasting<Kernels>().names[kernel] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, std::size_t shared_bytes,
                                     cudaStream_t stream) {
  pushed_configuration = {grid, block, shared_bytes, stream};
  return cudaSuccess;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, std::size_t* shared_bytes,
                                       cudaStream_t* stream) {
  *grid = pushed_configuration.grid;
  *block = pushed_configuration.block;
  *shared_bytes = pushed_configuration.shared_bytes;
  *stream = pushed_configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, std::size_t,
                               cudaStream_t stream) {
  return launch_kernel(kernel, grid, block, stream);
}
// NOLINTEND(bugprone-reserved-identifier)

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, std::size_t,
                             cudaStream_t stream) {
  return launch_kernel(kernel, grid, block, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* kernel, void**) {
  return launch_kernel(kernel, how->gridDim, how->blockDim, how->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = kMostThreadsPerBlock;
  attributes->numRegs = kRegistersPerThread;
  attributes->ptxVersion = attributes->binaryVersion = kArchitecture;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int,
                                                          std::size_t) {
  *blocks = kBlocksPerMultiprocessor;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   std::size_t, unsigned) {
  *blocks = kBlocksPerMultiprocessor;
  return cudaSuccess;
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  *module = stateless<CUmodule>();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char*) { return cuModuleLoadData(module, nullptr); }

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char* name) {
  const Locked locked;
  auto& kernels = lasting<Kernels>();
  const char* kept = kernels.loaded.emplace(name).first->c_str();
  kernels.names[kept] = kept;
  *kernel = reinterpret_cast<CUfunction>(const_cast<char*>(kept));
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = 0;
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = kMostThreadsPerBlock;
  if (which == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = kRegistersPerThread;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned,
                        CUstream stream, void**, void**) {
  return static_cast<CUresult>(
      launch_kernel(kernel, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, stream));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* how, CUfunction kernel, void**, void**) {
  return static_cast<CUresult>(launch_kernel(kernel, {how->gridDimX, how->gridDimY, how->gridDimZ},
                                             {how->blockDimX, how->blockDimY, how->blockDimZ},
                                             how->hStream));
}

}  // extern "C"
