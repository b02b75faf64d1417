#pragma once

#include "runtime/card/block_finder.h"
#include "runtime/card/convolutions.h"
#include "runtime/scope/refusals.h"

namespace dtr::runtime {

// Serves each of an accelerator's allocations, on whatever thread. It takes the lock only if the
// cache has no block, or if the block must be packed. See Note [A full card].
class Placer final : public device::Supplier {
 public:
  // It uses only those members of the card that need no lock.
  Placer(device::Accelerator& device, Card& card, BlockFinder& finder, Convolutions& convolutions,
         const Refusals& refusals)
      : device_(device), card_(card), finder_(finder), convolutions_(convolutions),
        refusals_(refusals) {}

  c10::DataPtr supply(Bytes bytes) override;
  Bytes room_for_workspace(Bytes cached) override;

 private:
  c10::DataPtr take_from_cache(Bytes bytes);  // Null if it has no block.
  c10::DataPtr serve_cache_miss(Bytes bytes);
  c10::DataPtr allocate_or_evict(Bytes bytes);

  device::Accelerator& device_;
  Card& card_;
  locking::Guarded<BlockFinder&> finder_;
  Convolutions& convolutions_;
  locking::Guarded<const Refusals&> refusals_;
};

}  // namespace dtr::runtime
