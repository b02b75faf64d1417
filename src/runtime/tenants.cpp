#include "runtime/tenants.h"

#include "checkpoint_tensor/slot.h"

namespace dtr::runtime {

using checkpoint_tensor::Slot;

void Tenants::note(const engine::Value& value) {
  if (!is_listed_ || value.bytes == 0) return;
  slots_[address_of(Slot::of(value).buffer())] = value.slot;
  constexpr std::size_t kToleratedStaleEntries = 1 << 14;
  if (slots_.size() < kToleratedStaleEntries + 2 * engine_.values().size()) return;
  slots_.clear();
  is_listed_ = false;
}

engine::Value* Tenants::find_movable(device::Address address,
                                     const std::optional<c10::Stream>& stream) {
  if (!std::exchange(is_listed_, true)) {
    for (const engine::Value* value : engine_.values()) {
      if (value->resident || engine::Engine::is_arriving(*value)) note(*value);
    }
  }
  const auto found = slots_.find(address);
  engine::Value* value = found != slots_.end() ? engine_.value_in_slot(found->second) : nullptr;
  const bool is_there = value != nullptr && engine_.can_move(*value) &&
                        address_of(Slot::of(*value).buffer()) == address &&
                        Slot::of(*value).stream == stream;
  return is_there ? value : nullptr;
}

}  // namespace dtr::runtime
