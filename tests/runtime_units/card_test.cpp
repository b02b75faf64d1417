#include <ATen/ops/empty.h>

#include "checkpoint_tensor/kernel_scope.h"
#include "hooks/allocators.h"
#include "replay/running_convolution.h"
#include "rig.h"
#include "runtime/card/compactor.h"
#include "runtime/card/placer.h"

namespace dtr::runtime::testing {

extern "C" void simulated_set(const char* name, std::int64_t value);

namespace {

constexpr Bytes kMiB = Bytes{1} << 20;

device::Accelerator& simulated_card() {
  simulated_set("capacity", 64 * kMiB);
  simulated_set("shows blocks", 1);
  at::empty({1}, at::device(c10::kPrivateUse1));  // The first allocation starts the allocator.
  static auto* const card = new device::Accelerator({c10::kPrivateUse1, 0});
  hooks::hook_allocator(*card);
  return *card;
}

struct CardRig : Rig {
  CardRig() : Rig(simulated_card()) {
    accelerator.set_supplier(&placer);
    scope->settings.limit = 64 * kMiB;
    limiter.reset();
  }
  ~CardRig() override { accelerator.set_supplier(nullptr); }

  at::Tensor blank(Bytes bytes) {
    return at::empty({bytes}, at::device(device.id()).dtype(c10::kByte));
  }

  device::Accelerator& accelerator = static_cast<device::Accelerator&>(device);
  Card card{engine, accelerator, scopes, roles};
  BlockFinder blocks{engine, accelerator, scopes, card, tenants};
  Convolutions convolutions{engine, scopes, accelerator};
  Placer placer{accelerator, card, blocks, convolutions, refusals};
};

}  // namespace

TEST_CASE_METHOD(CardRig,
                 "card: once it is crowded, the engine works to a margin until that is given up") {
  CHECK(card.choose_working_limit() == 64 * kMiB);
  card.note_miss(accelerator.ceiling(), 0);
  CHECK(card.choose_working_limit() < Card::usable(64 * kMiB));
  card.give_up_margin();
  CHECK(card.choose_working_limit() == 64 * kMiB);
}

TEST_CASE_METHOD(CardRig,
                 "placer: values are moved, not evicted, to join holes for a large block") {
  const at::Tensor x = blank(8);
  std::vector<at::Tensor> results(14);
  for (at::Tensor& result : results) result = record(x, [&] { return blank(4 * kMiB); });
  for (std::size_t i = 0; i < results.size(); i += 2) results[i].reset();
  locking::catch_up();
  const at::Tensor large = blank(16 * kMiB);
  CHECK(engine.counters().evictions == 0);
  for (std::size_t i = 1; i < results.size(); i += 2) {
    const auto address = address_of(storage_of(results[i])->_mutable_data_ptr_no_checks());
    CHECK(tenants.find_movable(address, device.current_stream()) == value_of(results[i]));
  }
}

TEST_CASE_METHOD(CardRig, "compactor: it clears a window only if each block in it can move") {
  const at::Tensor x = blank(8);
  std::vector<at::Tensor> results(4);
  for (at::Tensor& result : results) result = record(x, [&] { return blank(4 * kMiB); });
  const at::Tensor plain = blank(4 * kMiB);
  const auto window_of = [](const at::Tensor& tensor) {
    return device::Range{address_of(storage_of(tensor)->_mutable_data_ptr_no_checks()), 4 * kMiB};
  };
  const device::Range hole = window_of(results[2]);
  const device::Range window = window_of(results[0]);
  results[2].reset();
  locking::catch_up();
  Compactor compactor(engine, accelerator, tenants, 4 * kMiB, 64 * kMiB);
  CHECK_FALSE(compactor.clear(std::array{window_of(plain)}, Compactor::Means::kMove));
  CHECK(compactor.clear(std::array{window}, Compactor::Means::kMove));
  CHECK(window_of(results[0]).address == hole.address);
  const auto is_wanted = [&](device::Range one) { return one.overlaps(window); };
  CHECK(address_of(compactor.take(is_wanted, Compactor::kFewPlugs)) == window.address);
}

TEST_CASE_METHOD(CardRig,
                 "block finder: a lasting block lies lowest, though many holes fit better") {
  simulated_set("capacity", scope->settings.limit = 1024 * kMiB);
  limiter.reset();
  const at::Tensor x = blank(8);
  const at::Tensor evicted = record(x, [&] { return blank(2 * kMiB); });
  REQUIRE(engine.evictor().evict_one());
  at::Tensor lowest = record(x, [&] { return blank(8 * kMiB); });
  const auto address = address_of(storage_of(lowest)->_mutable_data_ptr_no_checks());
  std::vector<at::Tensor> results(4 * Compactor::kFewPlugs);
  for (at::Tensor& result : results) result = record(x, [&] { return blank(3 * kMiB); });
  for (std::size_t i = 1; i < results.size(); i += 2) results[i].reset();
  lowest.reset();
  locking::catch_up();

  card.note_miss(accelerator.ceiling(), 0);
  card.begin_backward(/*gradients_leave=*/false);
  card.begin_step();
  card.begin_forward();
  const c10::DataPtr block = blocks.take_lowest(3 * kMiB);
  REQUIRE(block);
  CHECK(address_of(block) <= address);
}

TEST_CASE_METHOD(CardRig, "convolutions: PyTorch may drop an engine only if no replay needs it") {
  using replay::RunningConvolution;
  const at::Tensor y = record(blank(8), [&] { return blank(kMiB); });
  auto& recorded = static_cast<replay::Recipe&>(*value_of(y)->producer->payload).convolution;
  recorded.engine_key = 1;
  recorded.thread = this_thread_number();
  const auto lack_memory = [&](std::uint64_t engine_key, RunningConvolution::Run run) {
    const RunningConvolution running(engine_key, run);
    try {
      throw std::bad_alloc();
    } catch (...) {
      convolutions.rethrow_shortage();
    }
  };
  using Abort = checkpoint_tensor::KernelScope::Abort;
  CHECK_THROWS_AS(lack_memory(1, RunningConvolution::Run::kFirst), Abort);
  CHECK_THROWS_AS(lack_memory(2, RunningConvolution::Run::kReplay), Abort);
  CHECK_THROWS_AS(lack_memory(2, RunningConvolution::Run::kFirst), std::bad_alloc);

  const engine::Operator& op = *value_of(y)->producer;
  CHECK_NOTHROW(check_same_engine(op, device.id()));
  ++recorded.thread;
  CHECK_THROWS_WITH(check_same_engine(op, device.id()), Catch::Contains("on another thread"));
}

}  // namespace dtr::runtime::testing
