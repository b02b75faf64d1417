#include "runtime/scope/autograd_clock.h"

#include "rig.h"

namespace dtr::runtime::testing {

TEST_CASE("autograd clock: each growth of the graph is reported once") {
  const at::Tensor x = filled(1).requires_grad_();
  take_autograd_position();
  filled(1).sin();
  CHECK_FALSE(take_autograd_position().extends_graph);
  x.sin();
  CHECK(take_autograd_position().extends_graph);
  CHECK_FALSE(take_autograd_position().extends_graph);
}

TEST_CASE("autograd clock: a backward pass shows its number, its graph's fate and its node's age") {
  const at::Tensor x = filled(1).requires_grad_();
  const std::uint64_t before = next_node_number();
  const at::Tensor y = x.sin();
  const std::uint64_t after = next_node_number();
  std::vector<bool> keeps_graph;
  std::vector<int> numbers;
  int successes = 0;
  y.register_hook([&](const at::Tensor& /*gradient*/) {
    CHECK((running_node_is_before(after) && !running_node_is_before(before)));
    keeps_graph.push_back(take_autograd_position().keeps_graph);
    numbers.push_back(backward_number());
    call_if_backward_succeeds([&] { ++successes; });
  });
  y.sum().backward({}, /*retain_graph=*/true);
  y.sum().backward();
  REQUIRE(keeps_graph == std::vector{true, false});
  CHECK((numbers[0] != numbers[1] && successes == 2));
  CHECK((!is_in_backward() && identify_running_node() == nullptr));
}

}  // namespace dtr::runtime::testing
