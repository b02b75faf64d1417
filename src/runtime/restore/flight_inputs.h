#pragma once

#include "runtime/history/tracked_storages.h"
#include "runtime/offloading/offloader.h"
#include "runtime/tiles/tile_chain.h"

namespace dtr::runtime {

// The memory that a replay or a run by tiles reads while it is in flight; see
// Note [Replays in flight]. The storages that this gives own nothing.
class FlightInputs {
 public:
  FlightInputs(device::Device& device, checkpoint_tensor::HeldInputs& held, Offloader& offloader,
               RunningKernel& running)
      : device_(device), held_(held), offloader_(offloader), running_(running) {}

  // Takes the buffer of a value that the engine has let this run overwrite. It can still be viewed.
  void take_buffer(const engine::Value& value);
  bool has_taken(const engine::Value* value) const {
    return std::ranges::any_of(taken_, [&](const auto& taken) { return taken.first == value; });
  }
  // Gives that buffer up again, for the result. Null if none was taken.
  c10::DataPtr release_buffer(const engine::Value* value);

  // The value's bytes, for `reader` to read on its stream. Throws if a held input has changed.
  c10::Storage view(engine::Value& value, const replay::Recipe& reader, std::string_view name);
  // The same, unless the run streams the value.
  TileChain::Input view_or_stream(engine::Value& value, const engine::TiledRun& run,
                                  const OperatorRecipe& reader);
  // Those of all of the operator's inputs.
  std::vector<TileChain::Input> view_or_stream(const engine::Operator& op,
                                               const engine::TiledRun& run);

  // Whether a view of each input has been had, so that comparing their bytes is safe.
  bool has_viewed_all = false;

 private:
  device::Device& device_;
  checkpoint_tensor::HeldInputs& held_;
  Offloader& offloader_;
  RunningKernel& running_;
  c10::SmallVector<std::pair<const engine::Value*, c10::DataPtr>, 1> taken_;
};

// REQUIRES: the operator can run by rows. No other kind of recipe does.
inline const OperatorRecipe& row_recipe_of(const engine::Operator& op) {
  return static_cast<const OperatorRecipe&>(replay::Recipe::of(op));
}

}  // namespace dtr::runtime
