// Trains one network twice, plainly and under a limit, and compares the weights.
#include <dtr/dtr.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/utils.h>

#include <iostream>

namespace {

constexpr int kWidth = 128;

std::vector<torch::Tensor> train() {
  torch::manual_seed(0);
  torch::nn::Sequential model;
  for (int layer = 0; layer < 24; ++layer) {
    model->push_back(torch::nn::Linear(kWidth, kWidth));
    model->push_back(torch::nn::GELU());
    model->push_back(torch::nn::Dropout(0.1));
  }
  torch::optim::Adam optimizer(model->parameters());
  for (int step = 0; step < 3; ++step) {
    const torch::Tensor batch = torch::randn({2048, kWidth});
    optimizer.zero_grad();
    torch::mse_loss(model->forward(batch), batch).backward();
    optimizer.step();
  }
  return model->parameters();
}

}  // namespace

int main() try {
  const auto plain = train();

  const dtr::Budget budget("40MiB", {.device = torch::kCPU});
  const auto limited = train();
  std::cout << budget.stats() << '\n';

  const bool same = std::equal(plain.begin(), plain.end(), limited.begin(),
                               [](const auto& a, const auto& b) { return a.equal(b); });
  std::cout << "weights are " << (same ? "identical" : "DIFFERENT") << '\n';
  return same && budget.stats().recomputed_ops > 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
