#include "runtime/history/running_kernels.h"

#include <algorithm>

#include "checkpoint_tensor/references.h"

namespace dtr::runtime {
namespace {

constexpr locking::Patience kWriterPatience(250);
constexpr std::chrono::microseconds kPollingPeriod(100);

}  // namespace

RunningKernels::Entry::Entry(RunningKernels& all, Kind kind) : all_(all), kind_(kind) {
  all.entries_.push_back(this);
}

RunningKernels::Entry::~Entry() {
  std::erase(all_.entries_, this);
  for (auto& storage : kept_alive_) checkpoint_tensor::drop_later(std::move(storage));
}

void RunningKernels::Entry::add(const c10::StorageImpl* storage, bool written) {
  uses_.push_back({storage, written});
  if (kind_ == Kind::kReplay) return;
  for (RunningKernel* other : all_.entries_) {
    if (other == this || other->kind_ == Kind::kReplay) continue;
    for (const Use& use : other->uses_) {
      if (use.storage == storage && (written || use.written)) spoiled_ = other->spoiled_ = true;
    }
  }
}

bool RunningKernels::Entry::uses_any(Storages storages) const {
  return std::ranges::any_of(uses_, [&](const Use& use) {
    return std::ranges::find(storages, use.storage) != storages.end();
  });
}

RunningKernel* RunningKernels::find_replay_reading(Storages storages) const {
  const auto found = std::ranges::find_if(entries_, [&](const Entry* kernel) {
    return kernel->kind_ == Kind::kReplay && !kernel->spoiled_ && kernel->uses_any(storages);
  });
  return found != entries_.end() ? *found : nullptr;
}

bool RunningKernels::await_replays(Storages storages) {
  locking::StallDetector detector(kWriterPatience);
  bool all_ended = true;
  while (Entry* replay = find_replay_reading(storages)) {
    if (replay->thread_ == std::this_thread::get_id() || detector.has_stalled(replay->clock_)) {
      replay->spoiled_ = true;
      for (c10::StorageImpl* storage : storages) {
        replay->kept_alive_.push_back(checkpoint_tensor::reference_to(*storage));
      }
      all_ended = false;
    } else {
      const locking::Unlocked unlocked;
      locking::block_on([] { std::this_thread::sleep_for(kPollingPeriod); });
    }
  }
  return all_ended;
}

bool RunningKernels::is_using(c10::StorageImpl& storage) const {
  return std::ranges::any_of(entries_, [&](const RunningKernel* kernel) {
    return kernel->uses_any(std::array{&storage});
  });
}

void RunningKernels::forget_other_threads() {
  std::erase_if(entries_, [](const RunningKernel* kernel) {
    return kernel->thread_ != std::this_thread::get_id();
  });
}

}  // namespace dtr::runtime
