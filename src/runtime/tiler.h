#pragma once

#include <span>
#include <vector>

#include "engine/backend.h"
#include "replay/tile_chain.h"
#include "runtime/running_kernels.h"

namespace dtr::runtime {

class Runtime;

// Carries out one of the engine's runs by tiles; see Note [Tiles]. Members need the lock.
class Tiler {
 public:
  // Takes the donor's buffer, and finds those of the other sources.
  Tiler(Runtime& runtime, const engine::TiledRun& run, RunningKernel& running);

  replay::TileChain::Input input_for(const engine::Value& value, std::string_view reader);

  // Runs the chain with this call at its end, which frees the lock. `fresh_bytes` is the size of a
  // first result that needs a buffer.
  std::vector<at::Tensor> run(const replay::OperatorRecipe& last,
                              std::vector<replay::TileChain::Input> inputs,
                              engine::Bytes fresh_bytes, replay::TileChain::Writes writes);
  // On the CPU, what that call itself has taken.
  engine::Nanos time_of_last_call() const {
    return chain_.time_of(static_cast<int>(run_.streamed.size()));
  }

  static bool replay(Runtime& runtime, const engine::Operator& op,
                     std::span<const engine::ReplayOutput> outputs, const engine::TiledRun& run);

 private:
  void account(const engine::Operator& op, engine::Nanos host_time);

  Runtime& runtime_;
  const engine::TiledRun& run_;
  RunningKernel& running_;
  c10::DataPtr donated_;
  replay::TileChain chain_;
};

}  // namespace dtr::runtime
