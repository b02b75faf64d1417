// cuDNN's graph interface, which PyTorch uses for convolutions and attention.
#pragma once

#include <cudnn.h>

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "machine.h"

namespace stand_in {

constexpr std::int64_t kEngines = 2;

// What a graph does. Its heuristics, engines, configurations and plans all carry a copy.
struct Work {
  double bytes = 0;
  double operations = 0;
  bool convolution = false;
  bool forward = false;
  bool nchw = false;
  std::int64_t engine = 0;
};

struct Descriptor {
  struct Attribute {
    std::int64_t count = 0;
    std::vector<std::byte> bytes;
    // Copies, since the caller may destroy a descriptor once it has passed it on.
    std::vector<std::shared_ptr<const Descriptor>> descriptors;
  };

  // Empty if the attribute was not set.
  template <typename Value>
  std::span<const Value> values(cudnnBackendAttributeName_t name) const {
    const auto found = attributes.find(name);
    if (found == attributes.end()) return {};
    const std::vector<std::byte>& bytes = found->second.bytes;
    return {reinterpret_cast<const Value*>(bytes.data()), bytes.size() / sizeof(Value)};
  }

  template <typename Value>
  Value value(cudnnBackendAttributeName_t name) const {
    const auto all = values<Value>(name);
    return all.empty() ? Value{} : all.front();
  }

  cudnnBackendDescriptorType_t type;
  std::map<cudnnBackendAttributeName_t, Attribute> attributes;
  Work work;
};

inline Descriptor& descriptor_at(cudnnBackendDescriptor_t handle) {
  return *static_cast<Descriptor*>(handle);
}

// cudnn_engines.cpp
Work work_of_graph(const Descriptor::Attribute& operations);
std::int64_t workspace_bytes(const Work& work);

}  // namespace stand_in
