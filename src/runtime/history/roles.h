// The storages that outlast a step, as the Python package has named them: weights and optimizer
// state, on all devices. The table keeps none of them alive.
#pragma once

#include <ATen/core/Tensor.h>

#include "checkpoint_tensor/checkpoint_tensor_impl.h"
#include "checkpoint_tensor/exposure.h"

namespace dtr::runtime {

struct Role {
  bool is_weight = false;  // Else it is optimizer state.
  bool is_trained = false;
  bool has_optimizer = false;
  bool is_replicated = false;  // By DDP.
  bool is_sharded = false;
  std::uint8_t states = 0;  // How many tensors of its size that optimizer takes for it.
  std::int32_t rows = 0;    // Of a weight that a layer multiplies by.
  std::string_view module;
};

class Roles : public device::StorageMap<Role> {
 public:
  bool is_named_weight(const c10::StorageImpl* storage) const {
    const Role* role = find(storage);
    return role != nullptr && role->is_weight;
  }
  // Also a leaf that needs a gradient, though no module has it.
  bool is_weight(const at::Tensor& tensor) const {
    return checkpoint_tensor::is_trained_leaf(tensor) ||
           is_named_weight(checkpoint_tensor::peek_storage(tensor));
  }
};

}  // namespace dtr::runtime
