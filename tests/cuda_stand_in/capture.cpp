// Graph capture, with CUDA's rules on what may be called meanwhile. A graph holds no work.
#include <utility>

#include "streams.h"

using namespace stand_in;

namespace {

thread_local cudaStreamCaptureMode capture_mode_of_thread = cudaStreamCaptureModeGlobal;
unsigned long long captures_begun = 0;

cudaStreamCaptureStatus status_of(const Capture* capture) {
  if (!capture) return cudaStreamCaptureStatusNone;
  return capture->valid ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusInvalidated;
}

}  // namespace

bool stand_in::breaks_capture() {
  Capture* capture = streams().capture;
  if (!capture || capture->mode == cudaStreamCaptureModeRelaxed ||
      capture_mode_of_thread == cudaStreamCaptureModeRelaxed) {
    return false;
  }
  capture->valid = false;
  return true;
}

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode_of_thread);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  const Locked locked;
  streams().capture = stream_at(stream).capture = new Capture{.id = ++captures_begun, .mode = mode};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const Locked locked;
  Capture* capture = stream_at(stream).capture;
  streams().capture = nullptr;
  for (Stream& joined : streams().all) joined.capture = nullptr;
  *graph = capture && capture->valid ? reinterpret_cast<cudaGraph_t>(capture) : nullptr;
  return *graph ? cudaSuccess : fail(cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData**, std::size_t* dependency_count) {
  const Locked locked;
  ++counts().capture_queries;
  Capture* capture = stream_at(stream).capture;
  *status = status_of(capture);
  if (id) *id = capture ? capture->id : 0;
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(capture);
  if (dependencies) *dependencies = nullptr;
  if (dependency_count) *dependency_count = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  cudaStreamCaptureStatus of_runtime{};
  cudaStreamIsCapturing(stream, &of_runtime);
  *status = static_cast<CUstreamCaptureStatus>(of_runtime);
  return CUDA_SUCCESS;
}

// PyTorch warns of a graph that has no node.
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, std::size_t* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t stream) {
  const Locked locked;
  launch(stream, 0, "graph");
  return cudaSuccess;
}

}  // extern "C"
