// cuDNN's handle, and the layers that PyTorch runs without a graph: batch norm and RNNs.
#include <cudnn.h>

#include <algorithm>
#include <vector>

#include "machine.h"

using namespace stand_in;

namespace {

constexpr double kBatchNormPasses = 3;  // Two reads and a write.
constexpr std::size_t kRnnSpaceBytes = kMiB;

std::int64_t element_bytes(cudnnDataType_t type) { return type == CUDNN_DATA_FLOAT ? 4 : 2; }

struct TensorShape {
  std::int64_t bytes() const {
    std::int64_t total = element_bytes(type);
    for (const int size : sizes) total *= size;
    return total;
  }

  cudnnDataType_t type = CUDNN_DATA_FLOAT;
  std::vector<int> sizes;
  std::vector<int> strides;
};

// PyTorch asks where each weight is in one flat buffer, which holds all matrices, then all biases.
// A layer has a matrix and a bias for each gate's input, then the same for each gate's state.
struct Rnn {
  int columns(int layer, int matrix) const {
    if (matrix >= gates) return hidden_size;
    return layer < directions ? input_size : hidden_size * directions;
  }

  std::int64_t bias_index(int layer, int matrix) const {
    return std::int64_t{2} * gates * layer + matrix;
  }

  std::int64_t matrix_offset(int layer, int matrix) const {
    std::int64_t all_columns = 0;
    for (int i = 0; i < bias_index(layer, matrix); ++i) {
      all_columns += columns(i / (2 * gates), i % (2 * gates));
    }
    return all_columns * hidden_size * element_bytes(type);
  }

  std::int64_t bias_offset(int layer, int matrix) const {
    return matrix_offset(layers, 0) + bias_index(layer, matrix) * hidden_size * element_bytes(type);
  }

  cudnnDataType_t type;
  int gates;
  int input_size;
  int hidden_size;
  int directions;
  int layers;  // Each direction counts as one.
};

int gates_of(cudnnRNNMode_t mode) {
  if (mode == CUDNN_LSTM) return 4;
  return mode == CUDNN_GRU ? 3 : 1;
}

TensorShape& shape_at(cudnnTensorDescriptor_t handle) {
  return *reinterpret_cast<TensorShape*>(handle);
}

Rnn& rnn_at(cudnnRNNDescriptor_t handle) { return *reinterpret_cast<Rnn*>(handle); }

cudnnStatus_t answer(std::size_t* where, std::size_t bytes) {
  if (where) *where = bytes;
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

extern "C" {

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = reinterpret_cast<cudnnHandle_t>(new LibraryHandle);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  stream_of(handle) = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  *stream = stream_of(handle);
  return CUDNN_STATUS_SUCCESS;
}

void cudnnGetLastErrorString(char* text, std::size_t) { *text = '\0'; }

cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* handle) {
  *handle = reinterpret_cast<cudnnTensorDescriptor_t>(new TensorShape);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t handle) {
  delete reinterpret_cast<TensorShape*>(handle);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t handle, cudnnDataType_t type,
                                         int rank, const int* sizes, const int* strides) {
  shape_at(handle) = {type, {sizes, sizes + rank}, {strides, strides + rank}};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetTensorNdDescriptor(cudnnTensorDescriptor_t handle, int wanted,
                                         cudnnDataType_t* type, int* rank, int* sizes,
                                         int* strides) {
  const TensorShape& shape = shape_at(handle);
  *type = shape.type;
  *rank = static_cast<int>(shape.sizes.size());
  std::copy_n(shape.sizes.begin(), std::min(wanted, *rank), sizes);
  std::copy_n(shape.strides.begin(), std::min(wanted, *rank), strides);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnTensorDescriptor_t,
    cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
    cudnnActivationDescriptor_t, std::size_t* bytes) {
  return answer(bytes, 0);
}

cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnTensorDescriptor_t,
    cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
    cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnActivationDescriptor_t,
    std::size_t* bytes) {
  return answer(bytes, 0);
}

cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnActivationDescriptor_t,
    cudnnTensorDescriptor_t, std::size_t* bytes) {
  const Locked locked;
  return answer(bytes, settings().batch_norm_reserve_bytes);
}

cudnnStatus_t cudnnBatchNormalizationForwardTrainingEx(
    cudnnHandle_t handle, cudnnBatchNormMode_t, cudnnBatchNormOps_t, const void*, const void*,
    cudnnTensorDescriptor_t input, const void*, cudnnTensorDescriptor_t, const void*,
    cudnnTensorDescriptor_t, void*, cudnnTensorDescriptor_t, const void*, const void*, double,
    void*, void*, double, void*, void*, cudnnActivationDescriptor_t, void*, std::size_t, void*,
    std::size_t) {
  const std::int64_t bytes = shape_at(input).bytes();
  const Locked locked;
  launch(stream_of(handle), memory_nanos(kBatchNormPasses * static_cast<double>(bytes)),
         "cudnn batch norm", {{"bytes", bytes}});
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreateRNNDescriptor(cudnnRNNDescriptor_t* handle) {
  *handle = reinterpret_cast<cudnnRNNDescriptor_t>(new Rnn{});
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyRNNDescriptor(cudnnRNNDescriptor_t handle) {
  delete reinterpret_cast<Rnn*>(handle);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t handle, cudnnRNNAlgo_t,
                                       cudnnRNNMode_t mode, cudnnRNNBiasMode_t,
                                       cudnnDirectionMode_t direction, cudnnRNNInputMode_t,
                                       cudnnDataType_t type, cudnnDataType_t, cudnnMathType_t,
                                       std::int32_t input_size, std::int32_t hidden_size,
                                       std::int32_t, std::int32_t layers, cudnnDropoutDescriptor_t,
                                       std::uint32_t) {
  const int directions = direction == CUDNN_BIDIRECTIONAL ? 2 : 1;
  rnn_at(handle) = {type, gates_of(mode), input_size, hidden_size, directions, layers * directions};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t, cudnnRNNDescriptor_t handle,
                                         std::size_t* bytes) {
  const Rnn& rnn = rnn_at(handle);
  return answer(bytes, rnn.bias_offset(rnn.layers, 0));
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t, cudnnRNNDescriptor_t handle,
                                      std::int32_t layer, std::size_t, const void* weights,
                                      std::int32_t matrix, cudnnTensorDescriptor_t matrix_shape,
                                      void** matrix_start, cudnnTensorDescriptor_t bias_shape,
                                      void** bias_start) {
  const Rnn& rnn = rnn_at(handle);
  const auto shape = [&](int columns) {
    const int rows = rnn.hidden_size;
    return TensorShape{rnn.type, {1, rows, columns}, {rows * columns, columns, 1}};
  };
  char* start = static_cast<char*>(const_cast<void*>(weights));
  if (matrix_shape) shape_at(matrix_shape) = shape(rnn.columns(layer, matrix));
  if (matrix_start) *matrix_start = start + rnn.matrix_offset(layer, matrix);
  if (bias_shape) shape_at(bias_shape) = shape(1);
  if (bias_start) *bias_start = start + rnn.bias_offset(layer, matrix);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t, cudnnRNNDescriptor_t, cudnnForwardMode_t,
                                        cudnnRNNDataDescriptor_t, std::size_t* workspace,
                                        std::size_t* reserve) {
  answer(workspace, kRnnSpaceBytes);
  return answer(reserve, kRnnSpaceBytes);
}

cudnnStatus_t cudnnDropoutGetStatesSize(cudnnHandle_t, std::size_t* bytes) {
  return answer(bytes, kRnnSpaceBytes);
}

cudnnStatus_t cudnnCreateDropoutDescriptor(cudnnDropoutDescriptor_t* handle) {
  *handle = stateless<cudnnDropoutDescriptor_t>();
  return CUDNN_STATUS_SUCCESS;
}

// A trace shows each seeding, since a replay must not cause one.
cudnnStatus_t cudnnSetDropoutDescriptor(cudnnDropoutDescriptor_t, cudnnHandle_t handle, float,
                                        void* states, std::size_t, unsigned long long seed) {
  if (!states) return CUDNN_STATUS_SUCCESS;
  const Locked locked;
  launch(stream_of(handle), 0, "cudnn dropout", {{"seed", static_cast<std::int64_t>(seed)}});
  return CUDNN_STATUS_SUCCESS;
}

}  // extern "C"
