// Where autograd stands on this thread. Apart, because autograd's headers are slow to compile.
#pragma once

#include <cstdint>

namespace dtr::checkpoint_tensor {

// The id of the running backward pass, or -1.
int current_backward_task();

// Autograd numbers each thread's nodes in order; this is the number of the next.
std::uint64_t next_node_number();
bool running_node_is_before(std::uint64_t number);
// Whether a node has been made since this thread last asked. Unlike requires_grad on an operator's
// arguments, that also shows the graphs of subclasses, transforms and custom functions.
bool take_graph_growth();

}  // namespace dtr::checkpoint_tensor
