#include "runtime/offloading/model_state.h"

#include "rig.h"

namespace dtr::runtime::testing {
namespace {

struct OffloadingRig : Rig {
  at::Tensor offloadable(float value) {
    at::Tensor weight = filled(value);
    const std::array tensors{weight.unsafeGetTensorImpl()};
    allowed.add(tensors);
    offloadables.convert_allowed(tensors);
    return weight;
  }

  std::shared_ptr<FakeDisk> disk = offload_to_a_disk();
};

}  // namespace

TEST_CASE_METHOD(OffloadingRig, "offloader: no transfer is awaited under the lock") {
  std::vector<bool> was_locked;
  disk->during_wait = [&] { was_locked.push_back(locking::is_locked()); };
  const at::Tensor weight = offloadable(3);
  leave_room_for(0);
  filled(0);
  CHECK(value_of(weight)->is_offloaded());
  CHECK(read(weight) == 3);
  CHECK(was_locked == std::vector{false, false});
}

TEST_CASE_METHOD(OffloadingRig, "offloader: another thread may use the engine during a wait") {
  const at::Tensor first = offloadable(3);
  const at::Tensor second = offloadable(4);
  disk->during_wait = [&] {
    std::thread([&] {
      const locking::Lock others;
      const at::Tensor& spared =
          value_of(first) != nullptr && value_of(first)->is_storing() ? second : first;
      if (value_of(spared) != nullptr) storages.keep(ours(spared));
    }).join();
  };
  leave_room_for(0);
  filled(0);
  CHECK(engine.context().interferences > 0);
  disk->during_wait = [] {};
  CHECK((read(first) == 3 && read(second) == 4));
}

TEST_CASE_METHOD(OffloadingRig, "writes: a replay that began during a wait for room is awaited") {
  const at::Tensor x = filled(1);
  std::vector<at::Tensor> results(4);
  for (at::Tensor& result : results) result = doubled(x);
  storages.evict_all();
  const std::array weights{offloadable(3), offloadable(4), offloadable(5)};
  leave_room_for(kBytes / 2);
  const at::Tensor first_to_need_room = filled(0);
  std::optional<RunningKernel> replay;
  disk->during_wait = [&] {
    const locking::Lock others;
    replay.emplace(kernels, RunningKernels::Kind::kReplay).add(storage_of(x), /*written=*/false);
  };
  writes.before_outside_write(*storage_of(x));
  CHECK((replay && replay->is_spoiled()));  // That is how a thread awaits a replay of its own.
  disk->during_wait = [] {};
}

TEST_CASE_METHOD(OffloadingRig,
                 "offloadables: one that others can reach stays plain, and says why") {
  const at::Tensor weight = filled(3);
  const std::array tensors{weight.unsafeGetTensorImpl()};
  allowed.add(tensors);
  {
    const at::Tensor view = weight.view({2, -1});
    offloadables.convert_all_allowed();
    CHECK((value_of(weight) == nullptr && offloadables.count_left_plain().shared == kBytes));
  }
  offloadables.convert_all_allowed();
  CHECK(value_of(weight) != nullptr);
}

TEST_CASE_METHOD(OffloadingRig, "offloadables: a weight with new data is taken up again") {
  const at::Tensor weight = filled(3);
  const std::array tensors{weight.unsafeGetTensorImpl()};
  allowed.add(tensors);
  offloadables.convert_new_data();
  CHECK(value_of(weight) == nullptr);
  offloadables.on_new_data(*tensors[0]);
  offloadables.convert_new_data();
  CHECK(value_of(weight) != nullptr);
}

TEST_CASE_METHOD(OffloadingRig, "model state: only an update that expects state is making any") {
  ModelState state{engine, scopes, steps, allowed, storages, limiter, offloadables};
  state.expects_optimizer_state = true;
  CHECK_FALSE(state.is_making_state());
  steps.on_update_begins();
  CHECK(state.is_making_state());
  state.expects_optimizer_state = false;
  CHECK_FALSE(state.is_making_state());
}

TEST_CASE_METHOD(OffloadingRig,
                 "model state: an update takes up the gradients of allowed weights") {
  const at::Tensor weight = offloadable(3).requires_grad_();
  const at::Tensor other = filled(3).requires_grad_();
  weight.mutable_grad() = filled(1);
  other.mutable_grad() = filled(1);
  ModelState{engine, scopes, steps, allowed, storages, limiter, offloadables}.begin_update();
  CHECK((value_of(weight.grad()) != nullptr && value_of(other.grad()) == nullptr));
}

TEST_CASE_METHOD(OffloadingRig, "loans: a lent weight is plain until the loans end") {
  const at::Tensor weight = offloadable(3);
  storages.evict_all();
  CHECK(loans.lend(ours(weight)));
  CHECK((value_of(weight) == nullptr && first_of(weight) == 3));
  CHECK_FALSE(loans.lend(ours(doubled(filled(1)))));
  exposures.addressed.erase(&ours(weight));  // This test is native code, which may keep an address.
  offloadables.convert_all_allowed();
  CHECK(value_of(weight) != nullptr);
}

}  // namespace dtr::runtime::testing
