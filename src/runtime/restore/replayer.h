#pragma once

#include "runtime/inputs/input_checks.h"
#include "runtime/limit/limiter.h"
#include "runtime/restore/flight_inputs.h"
#include "runtime/scope/call_costs.h"

namespace dtr::runtime {

// Fills evicted values' buffers again by running their recipes, whole or by tiles.
class Replayer final : public engine::Kernels {
 public:
  Replayer(device::Device& device, HeldInputs& held, RunningKernels& kernels,
           TrackedStorages& storages, Limiter& limiter, InputChecks& checks, Offloader& offloader,
           CallCosts& costs)
      : device_(device), held_(held), kernels_(kernels), storages_(storages), limiter_(limiter),
        checks_(checks), offloader_(offloader), costs_(costs) {}

  // What a run has made, and on the CPU the time of its own operator.
  template <typename Results>
  struct Timed {
    Results results;
    engine::Nanos time = 0;
  };

  // The first run of a call by tiles, which replays the streamed values in passing. `list_inputs`
  // gives the recipe's inputs. `fresh_bytes` is the size of a first result that needs a buffer.
  using ListInputs = c10::function_ref<std::vector<TileChain::Input>(FlightInputs&)>;
  Timed<std::vector<at::Tensor>> run_first_by_tiles(const OperatorRecipe& call,
                                                    const engine::TiledRun& run,
                                                    RunningKernel& running, ListInputs list_inputs,
                                                    Bytes fresh_bytes);

 private:
  // By output of the operator, and then by rider that has a value.
  using Outputs = Timed<std::vector<c10::DataPtr>>;

  bool replay(const engine::Operator& op, std::span<const engine::ReplayOutput> outputs,
              const engine::TiledRun* tiles) override;
  bool may_rerun(const engine::Operator& op) override { return !held_.is_blocked(op); }
  void surrender(engine::Value& value) override { storages_.hand_over_in_place(value); }

  void check_may_replay(const engine::Operator& op);
  Outputs replay_whole(const engine::Operator& op, FlightInputs& inputs);
  Outputs replay_by_tiles(const engine::Operator& op, const engine::TiledRun& run,
                          FlightInputs& inputs);
  // Its results are those of `last`, and then each rider's.
  Timed<std::vector<RowCall::Tensors>> run_chain(const OperatorRecipe& last,
                                                 std::vector<TileChain::Input> last_inputs,
                                                 const engine::TiledRun& run, FlightInputs& inputs,
                                                 Bytes fresh_bytes, TileChain::Writes writes);
  c10::DataPtr take_buffer_of(c10::StorageImpl& result);
  void check_streamed_inputs(const engine::TiledRun& run);

  device::Device& device_;
  HeldInputs& held_;
  RunningKernels& kernels_;
  TrackedStorages& storages_;
  Limiter& limiter_;
  InputChecks& checks_;
  Offloader& offloader_;
  CallCosts& costs_;
};

}  // namespace dtr::runtime
