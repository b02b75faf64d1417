#include <ATen/ops/sin.h>

#include "rig.h"
#include "runtime/calls/call_runner.h"
#include "runtime/inputs/coverage.h"
#include "runtime/offloading/offloaded_results.h"
#include "runtime/tiles/row_description.h"
#include "runtime/tiles/row_layout.h"

namespace dtr::runtime::testing {
namespace {

// A boxed call of one of PyTorch's operators.
struct Boxed {
  Boxed(const char* name, const char* overload, torch::jit::Stack arguments)
      : info(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload)),
        stack(std::move(arguments)) {}

  std::span<c10::IValue> operator()(std::vector<at::Tensor>* given) {
    if (given != nullptr) stack = {given->front()};
    if (given == nullptr)
      info.handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    return stack;
  }

  OperatorInfo info;
  torch::jit::Stack stack;
  Call call{info, c10::DispatchKeySet(c10::DispatchKey::CPU), stack,
            operators::Lifetime::kEndsInKernel, *this};
};

struct CallRig : Rig {
  // Returns the verdict. The results are on the call's stack.
  Verdict run(Boxed& boxed, AutogradPosition position = {}) {
    OpenCall open{boxed.call,
                  {.device = device.id(), .position = position, .reads_checkpoints = true},
                  RunningKernel(kernels, RunningKernels::Kind::kFirstRun)};
    steps.on_call(position);
    costs.look_up(open.call, open.at);
    signature = open.at.signature;
    runner.run(open);
    return open.verdict;
  }

  std::uint64_t signature = 0;
  Origins origins;
  Advisor advisor;
  OffloadedResults offloaded{engine, device, storages, offloadables};
  ModelState model_state{engine, scopes, steps, allowed, storages, limiter, offloadables};
  Attribution attribution{origins, advisor};
  Gradients gradients{engine, scopes, steps, storages};
  RowPlanner rows{engine, scopes, held, roles, limiter};
  Classifier classifier{device, scopes, held, gradients, rows};
  Finisher finisher{ledger,    device,      limiter,     gradients, costs,
                    offloaded, model_state, attribution, nullptr};
  Recording::Parts parts{engine, ledger,   device,  scopes, roles,
                         held,   storages, limiter, checks, gradients};
  CallRunner runner{parts, kernels, rows, classifier, guard, writes, offloader, replayer, finisher};
};

}  // namespace

TEST_CASE_METHOD(CallRig, "calls: a recorded one is timed, and replays to the same value") {
  const at::Tensor x = filled(2);
  Boxed sine("aten::sin", "", {x});
  CHECK(run(sine) == Verdict::kRecorded);
  CHECK(statistics.find(signature).timings == 1);
  CHECK(storages.evict_all() == 1);
  CHECK(read(sine.stack[0].toTensor()) == first_of(x.sin()));
  CHECK(scope->replays[""].operators == 1);
}

TEST_CASE_METHOD(CallRig,
                 "calls: a write in place makes a new value, and leaves the old one to history") {
  const at::Tensor x = filled(1);
  const at::Tensor y = doubled(x);
  const at::Tensor z = doubled(y);
  Boxed negate("aten::neg_", "", {y});
  CHECK(run(negate) == Verdict::kRecorded);
  storages.evict_all();
  CHECK((read(z) == 4 && read(y) == -2));
}

TEST_CASE_METHOD(CallRig, "calls: a kernel that throws leaves its inputs unlocked") {
  const at::Tensor y = doubled(filled(1));
  Boxed product("aten::mm", "", {y, y});
  CHECK_THROWS_AS(run(product), c10::Error);
  CHECK((value_of(y)->locks == 0 && ours(y).kernels == 0));
}

TEST_CASE_METHOD(CallRig, "classifier: each obstacle to a replay has its own verdict") {
  const auto classify = [&](const Boxed& boxed, Circumstances at = {.device = c10::kCPU}) {
    return classifier.classify(boxed.call, at, {});
  };
  const at::Tensor x = filled(1);
  const Boxed sine("aten::sin", "", {x});
  CHECK(classify(sine) == Verdict::kRecorded);
  CHECK(classify(sine, {.device = c10::kCPU, .capturing = true}) == Verdict::kCapturing);
  CHECK(classify(Boxed("aten::neg_", "", {x})) == Verdict::kSmall);
  CHECK(classify(Boxed("aten::sin", "", {x.to_sparse()})) == Verdict::kSpecialTensor);
  CHECK(classify(Boxed("aten::mul", "Tensor", {x, x.to(c10::kMeta)})) == Verdict::kOtherDevice);
}

TEST_CASE_METHOD(CallRig,
                 "gradients: what a backward pass makes stays plain, as does what follows") {
  const c10::AutoGradMode no_grad(false);
  Boxed gradient("aten::sin", "", {filled(1)});
  CHECK(run(gradient, {.in_backward = true}) == Verdict::kGradient);
  Boxed momentum("aten::neg", "", gradient.stack);
  CHECK(run(momentum) == Verdict::kGradient);
  CHECK(origins.find(storage_of(momentum.stack[0].toTensor()))->kind == MemoryKind::kGradients);
  Boxed other("aten::neg", "", {filled(1)});
  CHECK(run(other) == Verdict::kRecorded);
}

TEST_CASE_METHOD(CallRig, "offloaded results: one that cannot be replayed becomes a constant") {
  offload_to_a_disk();
  const at::Tensor x = filled(2);
  Boxed custom("aten::neg", "", {x});
  custom.info.trusted = false;
  CHECK(run(custom) == Verdict::kCustomOperator);
  const at::Tensor& result = custom.stack[0].toTensor();
  CHECK(origins.find(storage_of(result))->reason == Verdict::kCustomOperator);
  CHECK(storages.evict_all() == 1);
  CHECK((value_of(result)->is_offloaded() && read(result) == -2));
}

TEST_CASE_METHOD(CallRig, "rows: a result is born evicted, and is streamed to its reader") {
  engine.tiling().set_tiles_everything(true);
  const at::Tensor x = filled(2).view({64, -1});
  Boxed negate("aten::neg", "", {x});
  run(negate);
  const at::Tensor y = negate.stack[0].toTensor();
  Boxed maximum("aten::amax", "", {y, std::vector<std::int64_t>{1}, false});
  run(maximum);
  CHECK((value_of(y)->needs_replay() && engine.counters().tiled_ops == 2));
  CHECK(first_of(maximum.stack[0].toTensor()) == -2);
}

TEST_CASE("row layout: a piece stays within one sample, and a transposed tensor has no rows") {
  const auto layout_of = [](const at::Tensor& tensor) {
    const std::array tensors{
        TensorArgument(*tensor.unsafeGetTensorImpl(), {0, replay::Place::kWhole})};
    return RowLayout::find(*operators::find_row_rule(Boxed("aten::neg", "", {tensor}).info.handle),
                           tensors, std::array<c10::IValue, 1>{}, c10::kCPU, /*threads=*/1);
  };
  const at::Tensor logits = filled(1).view({4, 64, 16});
  const auto shifted = layout_of(logits.slice(1, 0, 63)).value_or(RowLayout());
  REQUIRE((shifted.rows == 252 && shifted.width == 16));
  const auto pieces = shifted.pieces_for({60, 70});
  REQUIRE(pieces.size() == 2);
  CHECK((pieces[0].end == 63 && pieces[1].begin == 63));
  CHECK(shifted.tile_of(0, pieces[1]).offset == logits.stride(0));
  CHECK_FALSE(layout_of(logits.transpose(1, 2)));
}

TEST_CASE("row description: tiles are for large calls, and a product can only be split") {
  const Circumstances at{.device = c10::kCPU};
  const auto describe = [&](const Boxed& boxed) {
    const RowDescription description(boxed.call, at, /*is_any_size=*/false);
    return std::pair(description.as_exact(), description.as_split());
  };
  const at::Tensor large = filled(1, 256 * kElements).view({-1, 64});
  const engine::RowInfo exact = describe(Boxed("aten::neg", "", {large})).first;
  CHECK(exact.result_bytes == 256 * kBytes);
  CHECK((exact.scratch_bytes > 0 && exact.scratch_bytes < exact.result_bytes));
  CHECK_FALSE(describe(Boxed("aten::neg", "", {filled(1).view({-1, 64})})).first);
  CHECK_FALSE(describe(Boxed("aten::add", "Tensor", {large, large, /*alpha=*/3})).first);

  const Boxed product("aten::mm", "", {large, filled(1, 2 * kElements).view({64, -1})});
  CHECK(estimate_result_bytes(product.call) == 512 * kBytes);
  CHECK_FALSE(describe(product).first);
  CHECK(describe(product).second.wide_bytes == 512 * kBytes);
}

TEST_CASE("coverage: all that a call reads is checked, but for a weight that autograd saves") {
  const at::Tensor weight = filled(1, 16 * kElements).view({64, -1});
  const auto cover = [](const at::Tensor& left, const at::Tensor& right) {
    const Boxed product("aten::mm", "", {left, right});
    std::vector<checkpoint_tensor::Coverage> found;
    for (const Argument& argument : product.call.tensors) {
      if (const auto coverage = find_coverage(product.call, argument, /*is_weight=*/true))
        found.push_back(*coverage);
    }
    return found.at(1);
  };
  at::Tensor x = filled(1).view({64, -1});
  CHECK((!cover(x, weight).is_sample && cover(x, weight).range.size() == 16 * kBytes));
  CHECK(cover(x, weight.slice(0, 0, 4)).range.size() == kBytes);
  CHECK(cover(x.requires_grad_(), weight).is_sample);
}

}  // namespace dtr::runtime::testing
