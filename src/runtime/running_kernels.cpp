#include "runtime/running_kernels.h"

#include <algorithm>
#include <thread>

#include "checkpoint_tensor/references.h"
#include "engine/contract.h"

namespace dtr::runtime {
namespace {

constexpr locking::Patience kWriterPatience(250);
constexpr std::chrono::microseconds kPollingPeriod(100);

std::vector<RunningKernel*>& running() {
  static auto* const kernels = new std::vector<RunningKernel*>;
  return *kernels;
}

}  // namespace

RunningKernel::RunningKernel(Kind kind) : kind_(kind) {
  DTR_REQUIRE(locking::is_locked());
  running().push_back(this);
}

RunningKernel::~RunningKernel() {
  std::erase(running(), this);
  for (auto& storage : kept_alive_) checkpoint_tensor::drop_later(std::move(storage));
}

void RunningKernel::add(const c10::StorageImpl* storage, bool written) {
  uses_.push_back({storage, written});
  if (kind_ == Kind::kReplay) return;
  for (RunningKernel* other : running()) {
    if (other == this || other->kind_ == Kind::kReplay) continue;
    for (const Use& use : other->uses_) {
      if (use.storage == storage && (written || use.written)) spoiled_ = other->spoiled_ = true;
    }
  }
}

bool RunningKernel::uses_any(Storages storages) const {
  return std::ranges::any_of(uses_, [&](const Use& use) {
    return std::ranges::find(storages, use.storage) != storages.end();
  });
}

bool RunningKernel::await_replays(Storages storages) {
  const auto is_in_the_way = [&](const RunningKernel* kernel) {
    return kernel->kind_ == Kind::kReplay && !kernel->spoiled_ && kernel->uses_any(storages);
  };
  locking::StallDetector detector(kWriterPatience);
  bool all_ended = true;
  for (;;) {
    const auto found = std::ranges::find_if(running(), is_in_the_way);
    if (found == running().end()) return all_ended;
    RunningKernel& replay = **found;
    if (replay.id_ == std::this_thread::get_id() || detector.has_stalled(replay.clock_)) {
      replay.spoiled_ = true;
      for (c10::StorageImpl* storage : storages) {
        replay.kept_alive_.push_back(checkpoint_tensor::reference_to(*storage));
      }
      all_ended = false;
    } else {
      const locking::Unlocked unlocked;
      locking::block_on([] { std::this_thread::sleep_for(kPollingPeriod); });
    }
  }
}

bool RunningKernel::is_using(c10::StorageImpl& storage) {
  c10::StorageImpl* const storages = &storage;
  return std::ranges::any_of(running(), [&](const RunningKernel* kernel) {
    return kernel->uses_any({&storages, 1});
  });
}

void RunningKernel::forget_other_threads() {
  std::erase_if(running(), [](const RunningKernel* kernel) {
    return kernel->id_ != std::this_thread::get_id();
  });
}

}  // namespace dtr::runtime
