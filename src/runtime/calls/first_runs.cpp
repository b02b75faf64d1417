#include "runtime/calls/first_runs.h"

#include "checkpoint_tensor/kernel_scope.h"
#include "device/raw_tensor.h"
#include "replay/random.h"
#include "replay/running_convolution.h"
#include "runtime/calls/accelerated.h"
#include "runtime/scope/modules.h"

namespace dtr::runtime {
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

// The call as a recipe whose inputs are its tensors on the device, in order.
std::unique_ptr<replay::OperatorRecipe> describe_as_recipe(const Call& call,
                                                           const Circumstances& at) {
  auto recipe = std::make_unique<replay::OperatorRecipe>(
      call.info.handle, call.info.name, call.keys, at.device, call.info.is_pointwise);
  recipe->stream = at.stream;
  recipe->module = this_threads_module().label;
  for (const c10::IValue& value : call.values) {
    const bool is_on_device = value.isTensor() && value.toTensor().defined() &&
                              !value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
    recipe->arguments.push_back(is_on_device ? c10::IValue(at::Tensor()) : value);
  }
  for (const Argument& argument : call.tensors) {
    TensorArgument& tensor = recipe->tensors.emplace_back(argument.impl(), argument.place);
    if (!argument.shape_only) tensor.input = static_cast<int>(recipe->tensors.size()) - 1;
  }
  return recipe;
}

// Copies keep even the strides of dimensions of size 1, by which a later product chooses its
// kernel.
void keep_strides(const Call& call, const at::Tensor& result) {
  const c10::TensorImpl& source = call.tensors.front().impl();
  const bool is_copy = call.info.has(Quirk::kCopies);
  const c10::IValue& format = call.values.back();
  if (is_copy && source.is_contiguous() &&
      (format.isNone() || format.toMemoryFormat() == c10::MemoryFormat::Preserve)) {
    result.unsafeGetTensorImpl()->set_sizes_and_strides(source.sizes(), source.strides());
  }
}

TileChain::Input plain_input(const Argument& argument, c10::Device device) {
  if (argument.shape_only || device.is_meta())
    return {device::borrow_storage(nullptr, argument.storage_bytes(), device)};
  c10::StorageImpl& storage = *argument.storage();
  return {device::borrow_storage(storage._mutable_data_ptr_no_checks().get(),
                                 argument.storage_bytes(), device)};
}

}  // namespace

FirstRun run_whole(Call& call, const Circumstances& at, Recording* recording,
                   const Settings& settings) {
  using checkpoint_tensor::KernelScope;
  using replay::RunningConvolution;
  const OperatorInfo& info = call.info;
  std::optional<RunningConvolution> convolution;
  if (const std::uint64_t key = describe_convolution(call, at, settings).engine_key; key != 0) {
    convolution.emplace(key, RunningConvolution::Run::kFirst);
  }

  const locking::Unlocked unlocked;
  std::optional<replay::FirstDraw> draw;
  if (recording != nullptr) {
    recording->digest_exposed_inputs();
    if (!at.device.is_meta() && info.draws_random_numbers(call.values)) {
      begin_draw(call, at.device, recording->recipe(), draw);
    }
  }
  FirstRun run;
  std::optional<device::Stopwatch> stopwatch;
  if (at.is_timed && at.stream) stopwatch.emplace(*at.stream);
  using Clock = std::chrono::steady_clock;
  const bool is_timed_by_host = at.is_timed && !at.stream;
  const Clock::time_point start = is_timed_by_host ? Clock::now() : Clock::time_point();
  // A custom operator may have meant to catch a refusal.
  const auto tolerated =
      info.is_builtin ? KernelScope::Shortage::kOfDevice : KernelScope::Shortage::kRefusal;
  run.fell_back = KernelScope(info.name, info.trusted, recording != nullptr)
                      .run([&] { run.results = call.kernel(nullptr); }, tolerated);
  if (is_timed_by_host) run.time = std::chrono::nanoseconds(Clock::now() - start).count();
  if (stopwatch) run.laps = stopwatch->stop();

  // Most custom operators draw nothing, and their replays should leave the default generator alone.
  if (draw && !info.is_builtin &&
      recording->recipe().generator_argument == replay::OperatorRecipe::kNoArgument &&
      !draw->has_drawn()) {
    recording->recipe().generator = {};
  }
  return run;
}

FirstRun run_by_rows(OpenCall& open, LockedInputs& inputs, Recording* recording,
                     Replayer& replayer) {
  Call& call = open.call;
  const c10::Device device = open.at.device;
  const std::unique_ptr<OperatorRecipe> recipe = describe_as_recipe(call, open.at);
  recipe->block_rows = open.rows.block_rows;
  std::vector<at::Tensor> results;
  FirstRun run;
  if (inputs.way() == engine::Way::kBornEvicted) {
    const locking::Unlocked unlocked;
    if (recording != nullptr) recording->digest_exposed_inputs();
    run_unseen(*recipe, [&] { results = outline_results(RowCall(*recipe)); });
  } else {
    const engine::CallByRows& by_rows = *inputs.by_rows();
    const auto list_inputs = [&](FlightInputs& flight) {
      if (recording != nullptr) {
        const locking::Unlocked unlocked;
        recording->digest_exposed_inputs();
      }
      std::vector<TileChain::Input> list;
      for (const Argument& argument : call.tensors) {
        list.push_back(
            inputs.has(argument)
                ? flight.view_or_stream(*inputs.values()[argument.input], by_rows.run, *recipe)
                : plain_input(argument, device));
      }
      return list;
    };
    auto made = replayer.run_first_by_tiles(*recipe, by_rows.run, open.running, list_inputs,
                                            call.info.is_mutable ? 0 : by_rows.rows.result_bytes);
    results = std::move(made.results);
    if (device.is_cpu()) run.time = made.time;
  }
  if (!call.info.is_mutable) keep_strides(call, results.front());
  {
    const locking::Unlocked unlocked;  // The stack's tensors may have Python objects.
    if (call.info.is_mutable) results = {call.tensors.front().tensor()};
    run.results = call.kernel(&results);
    results.clear();
  }
  inputs.end_tiles();
  return run;
}

}  // namespace dtr::runtime
