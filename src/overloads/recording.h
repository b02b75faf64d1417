#pragma once

#include "overloads/results.h"
#include "replay/operator_recipe.h"

namespace dtr::overloads {

using Values = c10::SmallVector<engine::Value*, 4>;

// The making of one call's recipe. It begins before the kernel runs, and is dropped unless it is
// completed after. Members need the lock, apart from those that run_kernel uses.
class Recording {
 public:
  // `inputs` are the call's checkpointed ones, in the order of Argument::input.
  Recording(Call& call, const Circumstances& circumstances, const Values& inputs);
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  ~Recording();

  // Copies the plain tensors that the kernel is about to write. False if there is no room.
  bool copy_written_inputs();

  // For run_kernel.
  replay::OperatorRecipe& recipe() { return *recipe_; }
  void digest_exposed_inputs();

  // Whether the call is still worth recording, now that its kernel has run.
  runtime::Verdict review(const NewResults& found);
  // Ends the call in the engine, and makes its results and the tensors that it wrote evictable.
  // `gradient_depth` is 0 unless they are gradients.
  void complete(const NewResults& found, std::span<c10::IValue> results, engine::CallInfo& info,
                engine::Way way, int gradient_depth);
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

  Call& call_;
  const Circumstances& circumstances_;
  const Values& inputs_;
  std::unique_ptr<replay::OperatorRecipe> recipe_;
  Values held_inputs_;      // The plain ones, which come after `inputs_`.
  Values new_held_inputs_;  // Those that this call made, and must release.
  std::vector<Exposed> exposed_;
  c10::SmallVector<CheckpointStorage*, 2> outputs_;
};

}  // namespace dtr::overloads
