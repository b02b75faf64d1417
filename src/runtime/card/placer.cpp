#include "runtime/card/placer.h"

#include "checkpoint_tensor/kernel_scope.h"
#include "device/stopwatch.h"
#include "runtime/scope/updates.h"

namespace dtr::runtime {

using checkpoint_tensor::KernelScope;

c10::DataPtr Placer::supply(Bytes bytes) {
  try {
    device::Stopwatch::pause_this_threads();
    device::Device::Claim claim(device_, bytes, device_.cache().block_bytes(bytes));
    c10::DataPtr block = take_from_cache(bytes);
    if (block) {
      claim.commit_cached();
    } else {
      block = serve_cache_miss(bytes);
      claim.commit();
    }
    device::Stopwatch::resume_this_threads();
    return block;
  } catch (std::exception& error) {
    if (auto* shortage = dynamic_cast<c10::OutOfMemoryError*>(&error);
        shortage != nullptr && is_in_protected_update()) {
      shortage->add_context(
          "torch_dtr: the device itself has no room to finish the optimizer's update, so some "
          "weights may have been updated. Load your last saved weights and optimizer state.");
    }
    KernelScope::note_shortage(std::current_exception(), KernelScope::Shortage::kOfDevice);
    convolutions_.rethrow_shortage();
  }
}

Bytes Placer::room_for_workspace(Bytes cached) {
  const auto lock = device_.lock_for_allocation();
  return lock ? finder_.get(*lock).room_for_workspace(cached) : cached;
}

c10::DataPtr Placer::take_from_cache(Bytes bytes) {
  if (!device_.cache().shows_blocks()) return {};
  card_.note_request(bytes);
  if (card_.is_packing() && bytes > device::BlockCache::kLargestSmallBlock &&
      !KernelScope::is_recorded()) {
    if (const auto lock = device_.lock_for_allocation()) {
      if (c10::DataPtr block = finder_.get(*lock).take_lowest(bytes)) return block;
    }
  }
  return device_.take_cached(bytes);
}

c10::DataPtr Placer::serve_cache_miss(Bytes bytes) {
  if (!device_.cache().shows_blocks()) return allocate_or_evict(bytes);
  if (const auto lock = device_.lock_for_allocation()) {
    if (c10::DataPtr block = finder_.get(*lock).take_without_growing(bytes)) return block;
  }
  return allocate_or_evict(bytes);
}

c10::DataPtr Placer::allocate_or_evict(Bytes bytes) {
  for (int attempt = 0;; ++attempt) {
    try {
      return device_.allocate(bytes);
    } catch (c10::OutOfMemoryError& error) {
      const auto lock = device_.lock_for_allocation();
      if (!lock) throw;
      auto block = finder_.get(*lock).recover_from_failure(bytes, attempt);
      if (!block) {
        const std::string obstacles = refusals_.get(*lock).describe_obstacles_to_offloading();
        if (!obstacles.empty()) error.add_context("torch_dtr:" + obstacles);
        throw;
      }
      if (*block) return std::move(*block);
    }
  }
}

}  // namespace dtr::runtime
