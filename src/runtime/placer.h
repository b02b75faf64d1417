#pragma once

#include "runtime/card.h"
#include "runtime/compactor.h"

namespace dtr::runtime {

// Finds a block for each of an accelerator's allocations, on whatever thread, taking
// the lock only if the cache has none. See Note [A full card].
class Placer final : public device::Supplier {
 public:
  Placer(engine::Engine& engine, device::Accelerator& device, Scopes& scopes)
      : engine_(engine),
        device_(device),
        scopes_(scopes),
        card_(engine, device, scopes),
        tenants_(engine) {}

  c10::DataPtr supply(Bytes bytes) override;
  Bytes room_for_workspace(Bytes cached) override;

  // A last chance to move a block that is about to become fixed: that of a resident value which is
  // leaving the engine, or of a new result on the current stream whose address nobody has seen.
  // REQUIRES: the lock is held.
  void pack_low(engine::Value& value);
  void pack_low(c10::DataPtr& buffer, Bytes bytes);

  Card& card() { return card_; }
  Tenants& tenants() { return tenants_; }

 private:
  using Means = Compactor::Means;

  c10::DataPtr find_block(Bytes bytes);
  // Each of these gives a null pointer if its way does not apply, or does not work.
  c10::DataPtr take_lowest(Bytes bytes);
  c10::DataPtr take_without_growing(Bytes bytes);
  c10::DataPtr take_cheapest(Bytes bytes, Means means);
  c10::DataPtr allocate_or_evict(Bytes bytes);

  Compactor compactor_for(Bytes request, Bytes pool);
  bool clear(Compactor& compactor, device::Range window, Means means = Means::kMoveOrEvict);
  void restore_claim();
  bool clear_segments(Bytes bytes, Bytes request);

  engine::Engine& engine_;
  device::Accelerator& device_;
  Scopes& scopes_;
  Card card_;
  Tenants tenants_;
};

}  // namespace dtr::runtime
