#include "checkpoint_tensor/autograd_clock.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <utility>

namespace dtr::checkpoint_tensor {

int current_backward_task() { return torch::autograd::get_current_graph_task_id(); }

std::uint64_t next_node_number() { return at::sequence_number::peek(); }

bool take_graph_growth() {
  thread_local std::uint64_t last = 0;
  const std::uint64_t now = next_node_number();
  return std::exchange(last, now) != now;
}

bool running_node_is_before(std::uint64_t number) {
  const auto node = torch::autograd::get_current_node();
  return node && node->sequence_nr() < number;
}

}  // namespace dtr::checkpoint_tensor
