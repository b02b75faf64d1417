#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <torch/library.h>

#include <list>

#include "rig.h"
#include "runtime/restore/flight_inputs.h"
#include "runtime/tiles/row_check.h"

namespace dtr::runtime::testing {
namespace {

// A call of one of PyTorch's operators on these tensors, which are its inputs in order.
std::shared_ptr<OperatorRecipe> recipe_of(const char* name, const char* overload,
                                          const std::vector<at::Tensor>& tensors,
                                          std::int32_t block_rows = 0) {
  static std::list<c10::OperatorHandle> handles;
  const auto& op =
      handles.emplace_back(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload));
  auto recipe = std::make_shared<OperatorRecipe>(
      op, name, c10::DispatchKeySet(c10::DispatchKey::CPU), c10::kCPU, /*pointwise=*/false);
  for (int i = 0; i < std::ssize(tensors); ++i) {
    recipe->arguments.emplace_back(at::Tensor());
    recipe->tensors.emplace_back(*tensors[i].unsafeGetTensorImpl(),
                                 replay::Place{i, replay::Place::kWhole});
    recipe->tensors.back().input = i;
  }
  recipe->block_rows = block_rows;
  return recipe;
}

std::vector<RowCall::Tensors> run(TileChain& chain, const OperatorRecipe& any_recipe) {
  std::vector<RowCall::Tensors> results;
  run_unseen(any_recipe, [&] { results = chain.run({}, 0, TileChain::Writes::kToACopy); });
  return results;
}

// Whole numbers, whose products are exact in any order.
at::Tensor matrix(std::int64_t rows, std::int64_t columns) {
  return at::arange(rows * columns, c10::kFloat).remainder(7).view({rows, columns});
}

}  // namespace

TEST_CASE("tile chain: two readers share a split product's tiles, which are never whole") {
  const at::Tensor x = matrix(1000, 8);
  const at::Tensor w = matrix(8, 256);
  const at::Tensor wide = x.mm(w);
  const auto product = recipe_of("aten::mm", "", {x, w}, 24);
  const auto by_rows = recipe_of("aten::mm", "", {wide, w.t()}, 24);
  const auto across_rows = recipe_of("aten::mm", "", {x.t(), wide}, 24);
  TileChain chain(device::cpu(), 0);
  chain.add_streamed(*product, {{x.storage()}, {w.storage()}}, 0,
                     static_cast<Bytes>(wide.nbytes()));
  chain.add_reader(*by_rows, {{.call = 0}, {w.storage()}}, 0);
  chain.add_reader(*across_rows, {{x.storage()}, {.call = 0}}, 0);
  const auto results = run(chain, *product);
  CHECK(results[0][0].equal(wide.mm(w.t())));
  CHECK(results[1][0].equal(x.t().mm(wide)));
}

TEST_CASE("tile chain: a reader may take rows that are shifted against the blocks, or far apart") {
  const at::Tensor x = matrix(1000, 8);
  const at::Tensor w = matrix(8, 256);
  const at::Tensor wide = x.mm(w);
  const std::vector halves{wide.slice(0, 3, 490), wide.slice(0, 501, 988)};
  const auto product = recipe_of("aten::mm", "", {x, w}, 24);
  const auto reader = recipe_of("aten::mul", "Tensor", halves);
  TileChain chain(device::cpu(), 0);
  chain.add_streamed(*product, {{x.storage()}, {w.storage()}}, 0,
                     static_cast<Bytes>(wide.nbytes()));
  chain.add_reader(*reader, {{.call = 0}, {.call = 0}}, 0);
  CHECK(run(chain, *product)[0][0].equal(halves[0].mul(halves[1])));
}

TEST_CASE("row check: a kernel whose bits depend on its number of rows is found and remembered") {
  torch::Library library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  library.impl("deg2rad", [](const at::Tensor& x) { return x.add(x.numel()); });
  const at::Tensor x = matrix(1024, 1024);
  for (const auto& [name, is_exact] : {std::pair{"aten::neg", true}, {"aten::deg2rad", false}}) {
    const auto recipe = recipe_of(name, "", {x});
    const RowCall call(*recipe);
    bool has_same_bits = !is_exact;
    run_unseen(*recipe, [&] { has_same_bits = has_same_bits_by_rows(call); });
    CHECK(has_same_bits == is_exact);
    CHECK(differs_by_rows(name, call.layout(), recipe->tensors, c10::kCPU) == !is_exact);
  }
}

TEST_CASE_METHOD(Rig, "flight inputs: a buffer that a run has taken is still viewed in place") {
  const at::Tensor x = filled(1);
  const at::Tensor y = doubled(x);
  engine::Value& value = *value_of(y);
  const void* address = &first_of(y);
  RunningKernel running(kernels, RunningKernels::Kind::kReplay);
  FlightInputs inputs(device, held, offloader, running);
  CHECK(inputs.view(*held.find(storage_of(x)), Doubling(), "double").data() == &first_of(x));
  CHECK_FALSE(inputs.release_buffer(&value));
  inputs.take_buffer(value);
  CHECK(inputs.has_taken(&value));
  CHECK(checkpoint_tensor::Slot::of(value).buffer().get_context() == nullptr);
  CHECK(inputs.view(value, Doubling(), "double").data() == address);
  checkpoint_tensor::Slot::of(value).buffer() = inputs.release_buffer(&value);
  CHECK(read(y) == 2);
}

TEST_CASE_METHOD(Rig, "buffers: a storage with an unknown holder stays, and another is freed") {
  const at::Tensor x = filled(1);
  const at::Tensor y = doubled(x);
  engine::Memory& memory = buffers;
  {
    const auto stranger = checkpoint_tensor::reference_to(*storage_of(y));
    CHECK_FALSE(memory.may_evict(*value_of(y)));
  }
  CHECK(memory.may_evict(*value_of(y)));
  const Bytes before = memory.bytes_in_use();
  CHECK(storages.evict_all() == 1);
  CHECK(before - memory.bytes_in_use() == kBytes);
}

TEST_CASE_METHOD(Rig,
                 "replay costs: a pause counts for no more than the first run, and a birth is no "
                 "replay's time") {
  const at::Tensor x = filled(1);
  const at::Tensor y = doubled(x);
  engine::Operator& op = *value_of(y)->producer;
  costs.learn_from_replay(op, 50 * op.cost, /*is_tiled=*/false);
  CHECK(slowdown.lost() == op.cost);
  op.has_run = false;
  costs.learn_from_replay(op, 7 * op.cost, /*is_tiled=*/true);
  const Explanation::Recomputation& counted = scope->replays[""];
  CHECK((counted.operators == 2 && counted.tiled_operators == 1));
  CHECK(counted.seconds == Approx(engine::to_seconds(50 * op.cost)));
  CHECK(slowdown.lost() == op.cost);
}

}  // namespace dtr::runtime::testing
