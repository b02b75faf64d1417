// Finds the values whose history should be dropped, by making them plain tensors.
#pragma once

#include <vector>

#include "checkpoint_tensor/held_inputs.h"
#include "engine/engine.h"

namespace dtr::checkpoint_tensor {

// The live values that could not be recomputed without one of `sources`, oldest first, leaving out
// those that depend on them only through another such value.
std::vector<engine::Value*> nearest_live_dependents(std::vector<engine::Value*> sources);

// Note [History that costs more than it saves]
// A prediction kept from each batch would keep each batch; a state carried from step to step would
// keep every step. So wherever a connected piece of history holds more memory than evicting all of
// its live values could free, those values become plain. So do those that are no larger
// than an input held for their sake alone, such as noise from torch.randn. The budget plays no part
// in this, which keeps a trace the same at every budget.
class HistoryTrimmer {
 public:
  HistoryTrimmer(const engine::Engine& engine, HeldInputs& held) : engine_(engine), held_(held) {}

  enum class Moment : std::uint8_t { kBeforeCall, kScopeEdge, kAfterStep };

  // Those live values, oldest first. It looks only so often that its cost per call is constant.
  std::vector<engine::Value*> find(Moment moment);

 private:
  bool is_due(Moment moment);

  const engine::Engine& engine_;
  HeldInputs& held_;
  std::size_t calls_ = 0;        // Since the last look.
  std::size_t values_then_ = 0;  // The fewest since the last look.
  Bytes abandoned_then_ = 0;
};

}  // namespace dtr::checkpoint_tensor
