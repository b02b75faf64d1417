#include "overloads/first_run.h"

#include "checkpoint_tensor/kernel_scope.h"
#include "locking/lock.h"
#include "overloads/accelerated.h"
#include "replay/random.h"
#include "replay/running_convolution.h"

namespace dtr::overloads {
namespace {

void begin_draw(Call& call, c10::Device device, replay::OperatorRecipe& recipe,
                std::optional<replay::FirstDraw>& draw) {
  const OperatorInfo& info = call.info;
  const bool passable = info.generator != OperatorInfo::kAbsent;
  const bool given = passable && call.values[info.generator].isGenerator();
  draw.emplace(
      given ? call.values[info.generator].toGenerator() : replay::default_generator(device),
      passable && info.is_builtin);
  if (draw->stand_in().defined()) call.values[info.generator] = draw->stand_in();
  recipe.generator = draw->state_before();
  // A custom kernel that was given no generator draws from the default one as it likes.
  if (given || (passable && info.is_builtin)) recipe.generator_argument = info.generator;
}

}  // namespace

FirstRun run_kernel(Call& call, const Circumstances& circumstances, Recording* recording) {
  using checkpoint_tensor::KernelScope;
  using replay::RunningConvolution;
  const OperatorInfo& info = call.info;
  std::optional<RunningConvolution> convolution;
  if (const std::uint64_t key = describe_convolution(call, circumstances).engine_key; key != 0) {
    convolution.emplace(key, RunningConvolution::Run::kFirst);
  }

  const locking::Unlocked unlocked;
  std::optional<replay::FirstDraw> draw;
  if (recording != nullptr) {
    recording->digest_exposed_inputs();
    if (!circumstances.device.is_meta() && info.draws_random_numbers(call.values)) {
      begin_draw(call, circumstances.device, recording->recipe(), draw);
    }
  }
  FirstRun run;
  std::optional<device::Stopwatch> stopwatch;
  if (circumstances.takes_stopwatch && circumstances.stream)
    stopwatch.emplace(*circumstances.stream);
  run.timer = circumstances.runtime.device().start_timer(circumstances.known);
  // A custom operator may have meant to catch a refusal.
  const auto tolerated =
      info.is_builtin ? KernelScope::Shortage::kOfDevice : KernelScope::Shortage::kRefusal;
  run.fell_back = KernelScope(info.name, info.trusted, recording != nullptr)
                      .run([&] { run.results = call.kernel(nullptr); }, tolerated);
  if (stopwatch) run.laps = stopwatch->stop();

  // Most custom operators draw nothing, and their replays should leave the default generator alone.
  if (draw && !info.is_builtin &&
      recording->recipe().generator_argument == replay::OperatorRecipe::kNoArgument &&
      !draw->has_drawn()) {
    recording->recipe().generator = {};
  }
  return run;
}

}  // namespace dtr::overloads
