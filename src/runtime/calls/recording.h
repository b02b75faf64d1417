#pragma once

#include "replay/operator_recipe.h"
#include "runtime/calls/gradients.h"
#include "runtime/calls/locked_inputs.h"
#include "runtime/history/new_results.h"
#include "runtime/history/roles.h"
#include "runtime/inputs/input_checks.h"
#include "runtime/limit/limiter.h"

namespace dtr::runtime {

// The making of one call's recipe. It begins before the kernel runs, and is dropped unless it is
// completed after.
class Recording {
 public:
  // What all of one device's recordings use.
  struct Parts {
    engine::Engine& engine;
    Ledger& ledger;
    device::Device& device;
    const Scopes& scopes;
    const Roles& roles;
    HeldInputs& held;
    TrackedStorages& storages;
    Limiter& limiter;
    InputChecks& checks;
    Gradients& gradients;
  };

  // `inputs` are the call's checkpointed ones, in the order of Argument::input.
  Recording(const Parts& parts, Call& call, const Circumstances& at, const Values& inputs);
  ~Recording();

  // Copies the plain tensors that the kernel is about to write. False if there is no room.
  bool copy_written_inputs();

  // These two are used while the kernel is about to run, without the lock.
  replay::OperatorRecipe& recipe() { return *recipe_; }
  void digest_exposed_inputs();

  // Whether the call is still worth recording, now that its kernel has run.
  Verdict review(const NewResults& found);
  // See Note [Checking inputs]. Pass no `result_bytes` for results that are born evicted: they
  // cannot stay resident instead, so no input is refused as too large to check.
  Verdict take_fingerprints(std::optional<Bytes> result_bytes);
  // Ends the call in the engine, and makes its results and the tensors that it wrote evictable.
  void complete(const NewResults& found, std::span<c10::IValue> results, engine::CallInfo& info,
                engine::Way way);
  // Comes after that; see Note [Exposed memory]. If it fails, it makes the results plain again.
  void copy_exposed_inputs();

 private:
  // An input that others can write.
  struct Exposed {
    Argument* argument;
    checkpoint_tensor::ByteRange range;
    std::optional<std::size_t> digest;  // Of its bytes before the kernel ran, on the host.
    engine::Value* value = nullptr;     // Its copy.
    bool needs_copy = true;
  };

  void note_arguments();
  void note_if_exposed(Argument& argument);
  void hold_plain_inputs();
  int add_held_input(engine::Value& value);

  const Parts& parts_;
  Call& call_;
  const Circumstances& at_;
  const Values& inputs_;
  std::unique_ptr<replay::OperatorRecipe> recipe_;
  Values held_inputs_;      // The plain ones, which come after `inputs_`.
  Values new_held_inputs_;  // Those that this call made, and must release.
  std::vector<Exposed> exposed_;
  c10::SmallVector<const Argument*, 2> fingerprinted_;  // As in Recipe::fingerprints.
  c10::SmallVector<CheckpointStorage*, 2> outputs_;
};

}  // namespace dtr::runtime
