// The two invented engines of every cuDNN graph, and what each costs.
//
// Engine 0 is the first choice. For a convolution of NCHW tensors it needs a workspace as large as
// they are. Engine 1 needs none, and takes twice as long.
#include <unistd.h>

#include <algorithm>

#include "cudnn_graph.h"

using namespace stand_in;

namespace {

constexpr double kAttentionOperationsPerByte = 256;  // As with a sequence of about 1024.
constexpr double kNchwTraffic = 3;                   // Its tensors are transposed and back.
// PyTorch's identifiers for a convolution's weight and result.
constexpr std::int64_t kWeightId = 'w';
constexpr std::int64_t kResultId = 'y';

double elements_of(const Descriptor& tensor) {
  double elements = 1;
  for (const std::int64_t size : tensor.values<std::int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS)) {
    elements *= static_cast<double>(size);
  }
  return elements;
}

// An operation's tensors that are in memory, by their identifiers.
std::map<std::int64_t, const Descriptor*> tensors_of(const Descriptor& operation) {
  std::map<std::int64_t, const Descriptor*> tensors;
  for (const auto& [name, attribute] : operation.attributes) {
    for (const auto& part : attribute.descriptors) {
      if (part->attributes.contains(CUDNN_ATTR_TENSOR_DIMENSIONS) &&
          !part->value<bool>(CUDNN_ATTR_TENSOR_IS_VIRTUAL)) {
        tensors[part->value<std::int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID)] = part.get();
      }
    }
  }
  return tensors;
}

void add_operation(Work& work, const Descriptor& operation) {
  const auto tensors = tensors_of(operation);
  for (const auto& [id, tensor] : tensors) {
    const auto type = tensor->value<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE);
    work.bytes += elements_of(*tensor) * (type == CUDNN_DATA_FLOAT ? 4 : 2);
  }
  const bool forward = operation.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR;
  const bool backward =
      operation.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR ||
      operation.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR;
  if (!(forward || backward) || !tensors.contains(kWeightId) || !tensors.contains(kResultId))
    return;

  const Descriptor& weight = *tensors.at(kWeightId);
  const Descriptor& result = *tensors.at(kResultId);
  const auto filters = weight.value<std::int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS);
  work.convolution = true;
  work.forward = forward;
  work.nchw = result.values<std::int64_t>(CUDNN_ATTR_TENSOR_STRIDES)[1] != 1;
  work.operations += 2 * elements_of(result) * elements_of(weight) / static_cast<double>(filters);
}

double nanos_of(const Work& work) {
  const bool swapped = work.convolution && settings().threads_disagree && gettid() != getpid();
  const std::int64_t fast_engine = swapped ? 1 : 0;
  const double traffic = work.bytes * (work.nchw ? kNchwTraffic : 1);
  return compute_nanos(work.operations, traffic, Precision::kHalf) *
         (work.engine == fast_engine ? 1 : 2);
}

}  // namespace

Work stand_in::work_of_graph(const Descriptor::Attribute& operations) {
  Work work;
  for (const auto& operation : operations.descriptors) add_operation(work, *operation);
  if (!work.convolution) work.operations = work.bytes * kAttentionOperationsPerByte;
  return work;
}

std::int64_t stand_in::workspace_bytes(const Work& work) {
  const Locked locked;
  const bool needed = work.nchw && work.engine == 0 && settings().convolution_workspaces;
  return needed ? static_cast<std::int64_t>(work.bytes) : 0;
}

extern "C" cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                             cudnnBackendDescriptor_t arguments) {
  const Work& work = descriptor_at(plan).work;
  const auto pointers =
      descriptor_at(arguments).values<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
  const Detail engine{"engine", work.engine};
  const Detail bytes{"bytes", static_cast<std::int64_t>(work.bytes)};
  const Detail nulls{"null_pointers", std::ranges::count(pointers, nullptr)};
  const Locked locked;
  if (work.convolution) {
    launch(stream_of(handle), nanos_of(work), "cudnn convolution",
           {engine, {"forward", work.forward}, bytes, nulls});
  } else {
    launch(stream_of(handle), nanos_of(work), "cudnn graph", {engine, bytes, nulls});
  }
  return CUDNN_STATUS_SUCCESS;
}
