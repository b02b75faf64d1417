// The driver's entry points and contexts. Its memory and kernels are with the runtime's.
#include <dlfcn.h>

#include "machine.h"

using namespace stand_in;

namespace {

CUresult do_nothing() { return CUDA_SUCCESS; }

}  // namespace

extern "C" {

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  static void* const self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  // cuda.h renames the functions that have a second version, but callers ask for the first name.
  *function = dlsym(self, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(self, name);
  if (!*function) *function = reinterpret_cast<void*>(&do_nothing);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// NVIDIA's own libraries ask for private tables, and would call through a null one.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "an error of the CUDA stand-in";
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  return static_cast<CUresult>(cudaDriverGetVersion(version));
}

CUresult cuDeviceGetCount(int* count) { return static_cast<CUresult>(cudaGetDeviceCount(count)); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  return static_cast<CUresult>(
      cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(which), device));
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = 0;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int) { return cuCtxGetDevice(device); }

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = stateless<CUcontext>();
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return cuCtxGetCurrent(context); }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

}  // extern "C"
