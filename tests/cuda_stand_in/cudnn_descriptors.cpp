// The descriptors that cuDNN's graphs, engines and plans are made of.
#include <algorithm>
#include <cstring>
#include <string_view>

#include "cudnn_graph.h"

using namespace stand_in;

namespace {

std::size_t size_of(cudnnBackendAttributeType_t type) {
  switch (type) {
    case CUDNN_TYPE_BOOLEAN:
    case CUDNN_TYPE_CHAR:
      return sizeof(char);
    case CUDNN_TYPE_HANDLE:
    case CUDNN_TYPE_INT64:
    case CUDNN_TYPE_DOUBLE:
    case CUDNN_TYPE_VOID_PTR:
      return sizeof(std::int64_t);
    case CUDNN_TYPE_FRACTION:
      return sizeof(cudnnFraction_t);
    default:
      return sizeof(std::int32_t);
  }
}

// Returns how many values there are, and writes up to `wanted` of them.
std::int64_t read_attribute(const Descriptor& descriptor, cudnnBackendAttributeName_t name,
                            cudnnBackendAttributeType_t type, std::int64_t wanted, void* values) {
  const auto number = [&](std::int64_t value) {
    if (wanted) *static_cast<std::int64_t*>(values) = value;
    return 1;
  };
  auto* const descriptors = static_cast<Descriptor**>(values);
  switch (name) {
    case CUDNN_ATTR_ENGINEHEUR_RESULTS:
      for (std::int64_t engine = 0; engine < std::min(wanted, kEngines); ++engine) {
        descriptors[engine]->work = descriptor.work;
        descriptors[engine]->work.engine = engine;
      }
      return wanted ? std::min(wanted, kEngines) : kEngines;
    case CUDNN_ATTR_ENGINECFG_ENGINE:
    case CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG:
      if (wanted) descriptors[0]->work = descriptor.work;
      return 1;
    case CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT:
      return number(kEngines);
    case CUDNN_ATTR_ENGINE_GLOBAL_INDEX:
      return number(descriptor.work.engine);
    case CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE:
    case CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE:
      return number(workspace_bytes(descriptor.work));
    case CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION: {
      constexpr std::string_view kJson{"{}", sizeof("{}")};
      kJson.copy(static_cast<char*>(values), wanted);
      return std::ssize(kJson);
    }
    default:
      break;
  }
  if (const auto bytes = descriptor.values<std::byte>(name); !bytes.empty()) {
    if (wanted) std::memcpy(values, bytes.data(), std::min(bytes.size(), wanted * size_of(type)));
    return descriptor.attributes.at(name).count;
  }
  // Some callers read a single value without looking at the count.
  if (wanted == 1 && type != CUDNN_TYPE_BACKEND_DESCRIPTOR) std::memset(values, 0, size_of(type));
  return 0;
}

}  // namespace

extern "C" {

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* handle) {
  *handle = new Descriptor{type};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t handle) {
  delete static_cast<Descriptor*>(handle);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, std::int64_t count,
                                       const void* values) {
  if (!values) return CUDNN_STATUS_SUCCESS;
  Descriptor::Attribute& attribute = descriptor_at(handle).attributes[name];
  attribute = {.count = count};
  if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    for (const Descriptor* part : std::span(static_cast<Descriptor* const*>(values), count)) {
      if (part) attribute.descriptors.push_back(std::make_shared<Descriptor>(*part));
    }
  } else {
    const auto* bytes = static_cast<const std::byte*>(values);
    attribute.bytes.assign(bytes, bytes + count * size_of(type));
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, std::int64_t wanted,
                                       std::int64_t* count, void* values) {
  const std::int64_t found =
      read_attribute(descriptor_at(handle), name, type, values ? wanted : 0, values);
  if (count) *count = found;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t handle) {
  Descriptor& descriptor = descriptor_at(handle);
  for (const auto& [name, attribute] : descriptor.attributes) {
    if (name == CUDNN_ATTR_OPERATIONGRAPH_OPS) {
      descriptor.work = work_of_graph(attribute);
    } else if (name == CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH ||
               name == CUDNN_ATTR_ENGINE_OPERATION_GRAPH || name == CUDNN_ATTR_ENGINECFG_ENGINE ||
               name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG) {
      descriptor.work = attribute.descriptors.front()->work;
    }
  }
  if (descriptor.attributes.contains(CUDNN_ATTR_ENGINE_GLOBAL_INDEX)) {
    descriptor.work.engine = descriptor.value<std::int64_t>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX);
  }
  return CUDNN_STATUS_SUCCESS;
}

}  // extern "C"
