#include "overloads/call.h"

#include "checkpoint_tensor/autograd_clock.h"
#include "checkpoint_tensor/convolutions.h"
#include "checkpoint_tensor/interception.h"
#include "checkpoint_tensor/slot.h"
#include "checkpoint_tensor/write_watch.h"
#include "device/random.h"
#include "overloads/estimates.h"
#include "overloads/view.h"

namespace dtr::overloads {
namespace {

using checkpoint_tensor::ConvolutionScope;
using checkpoint_tensor::KernelScope;
using checkpoint_tensor::Lock;

std::atomic<int> evict_after_every_call = 0;  // How many blocks have asked for it.

}  // namespace

void set_evict_after_every_call(bool on) { evict_after_every_call += on ? 1 : -1; }

void run_boxed_call(const OperatorInfo& info, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  const auto kernel = [&] {
    info.handle.redispatchBoxed(keys, &stack);
    return std::span(stack).last(info.return_count);
  };
  Call(info, keys, std::span(stack).last(info.argument_count), Lifetime::kEndsInKernel, kernel)
      .run();
}

Call::Call(const OperatorInfo& info, c10::DispatchKeySet keys, std::span<c10::IValue> values,
           Lifetime lifetime, Kernel kernel)
    : info_(info),
      keys_(keys),
      values_(values),
      kernel_(kernel),
      tensors_(info, values, lifetime) {}

void Call::run() {
  runtime_ = choose_runtime();
  std::optional<Lock> lock;
  if (runtime_ != nullptr) lock.emplace();
  if (runtime_ == nullptr || !runtime_->is_active()) {
    lock.reset();
    const c10::impl::ExcludeDispatchKeyGuard exclude(checkpoint_tensor::kDispatchKey);
    kernel_();
    return;
  }
  prepare();
  checkpoint_tensor::renew_backward_on_this_thread();
  try {
    // See Note [The runtime's lock].
    std::optional<checkpoint_tensor::Loan> loan;
    if (tensors_.any([&](const Argument& argument) { return overwrites(argument); })) {
      loan.emplace();
    } else {
      lock.reset();
    }
    run_kernel();
  } catch (...) {
    if (!lock) lock.emplace();
    abandon();
    throw;
  }
  if (!lock) lock.emplace();
  finish();
  if (evict_after_every_call > 0) runtime_->evict_all();
}

std::optional<c10::Device> Call::device_argument() const {
  if (info_.device == OperatorInfo::kAbsent || !values_[info_.device].isDevice()) return {};
  const c10::Device target = values_[info_.device].toDevice();
  if (target.is_cpu() || target.is_meta()) return target.type();
  if (!c10::impl::hasDeviceGuardImpl(target.type())) return target;  // PyTorch will refuse it.
  return target.has_index() ? target : c10::impl::getDeviceGuardImpl(target.type())->getDevice();
}

// The device that gets the results; failing that, one that has a stake in an argument.
Call::Runtime* Call::choose_runtime() const {
  if (const auto target = device_argument()) {
    if (Runtime* runtime = Runtime::find_active(*target)) return runtime;
  }
  Runtime* chosen = nullptr;
  for (const Argument& argument : tensors_) {
    if (argument.storage() == nullptr) continue;
    const c10::Device device = argument.storage()->device();
    Runtime* runtime = Runtime::find_active(device);
    if (runtime != nullptr && (!device.is_cpu() || argument.written)) return runtime;
    if (chosen == nullptr) chosen = runtime;
  }
  return chosen;
}

void Call::prepare() {
  device::Device& device = runtime_->device();
  phase_ = {
      .backward_task = checkpoint_tensor::current_backward_task(),
      .extends_graph = checkpoint_tensor::take_graph_growth(),
      .reads_checkpoints = tensors_.any([](const Argument& a) { return a.managed() != nullptr; })};
  // A copy to another device takes other time and memory than the same copy from it.
  leaves_device_ = device_argument().value_or(device.id()) != device.id();
  signature_ = signature_of(info_, tensors_, values_) + (leaves_device_ ? 1 : 0);
  known_ = runtime_->call_statistics().find(signature_);
  causal_ = info_.causal != OperatorInfo::kAbsent && values_[info_.causal].toBool();
  stream_ = device.current_stream();
  capturing_ = stream_ && runtime_->accelerator()->is_capturing(*stream_);

  try {
    runtime_->enter(phase_);
    runtime_->limiter().set_operator(info_.name);
    for (const Argument& argument : tensors_) {
      if (!argument.shape_only && argument.managed() == nullptr && argument.is_on(device.id())) {
        device.notice(*argument.storage());
      }
    }
    from_gradients_ = follows_from_gradients();
    if (from_gradients_ && info_.may_write) mark_writes_as_from_gradients();
    if (phase_.reads_checkpoints) keep_unmanageable_inputs();
    if (!checkpoint_tensor::kCanWatchWrites) prepare_unwatched_writes();
    prepare_writes();
    if (phase_.reads_checkpoints) gather_inputs();
    if (recordable_) begin_record();

    engine::Engine& engine = runtime_->engine();
    runtime_->untracked().report();
    const std::int64_t replays = engine.counters().recomputed_ops;
    // No plan knows the signature 0, so none replays anything during capture.
    engine.begin_call(inputs_, capturing_ ? 0 : signature_);
    try {
      if (stream_) await_replays(*stream_);
    } catch (...) {
      engine.abandon_call(inputs_);
      throw;
    }
    if (engine.counters().recomputed_ops != replays) runtime_->untracked().skip();
  } catch (...) {
    runtime_->untracked().skip();
    settle();
    throw;
  }
  tensors_.mark();
  if (!info_.trusted) tensors_.watch_marked();
}

// Eviction relies on one engine seeing every use of a storage, in the order of one stream.
void Call::keep_unmanageable_inputs() {
  for (const Argument& argument : tensors_) {
    CheckpointStorage* storage = argument.managed();
    if (storage == nullptr || argument.shape_only) continue;
    if (&storage->runtime != runtime_ || capturing_ || info_.has(kKeepsArguments) ||
        checkpoint_tensor::Slot::of(*storage->value).stream != stream_) {
      storage->runtime.keep(*storage);
    }
  }
}

// Stands in for watching storages: for tensors whose version moves without a write to their data,
// and for blank ones that a custom operator may be about to fill without saying so.
void Call::prepare_unwatched_writes() {
  for (const Argument& argument : tensors_) {
    if (CheckpointStorage* storage = argument.managed();
        storage != nullptr && !info_.trusted && storage->value.load()->producer->inputs.empty()) {
      storage->runtime.hand_over(*storage);
    }
    if (argument.written && checkpoint_tensor::has_left_its_base(argument.tensor())) {
      before_version_moves(*argument.tensor()._base().unsafeGetTensorImpl());
    }
  }
  if (info_.has(kKeepsArguments) && info_.name.starts_with("aten::set_")) {
    before_version_moves(tensors_.front().impl());
  }
}

// A recorded write to a checkpoint storage makes a new version of it. Any other write needs the old
// contents made safe, which can turn further arguments plain: hence the loop.
void Call::prepare_writes() {
  for (;;) {
    // What dropped history held must be gone before room is made, or a simulation evicts otherwise.
    Lock::catch_up();
    recordable_ = can_record();
    c10::SmallVector<c10::StorageImpl*, 4> storages;
    for (Argument& argument : tensors_) {
      if (!argument.written || argument.write_prepared || argument.storage() == nullptr) continue;
      if (recordable_ && argument.managed() != nullptr) continue;
      argument.write_prepared = true;
      storages.push_back(argument.storage());
    }
    if (storages.empty()) return;
    Runtime::before_write(storages);
  }
}

void Call::gather_inputs() {
  for (Argument& argument : tensors_) {
    CheckpointStorage* storage = argument.managed();
    if (storage == nullptr || argument.shape_only) continue;
    std::size_t& index = storage->input_hint;
    if (index >= inputs_.size() || inputs_[index] != storage->value) {
      index = inputs_.size();
      inputs_.push_back(storage->value);
    }
    argument.input = static_cast<int>(index);
  }
}

void Call::run_kernel() {
  device::Device& device = runtime_->device();
  std::optional<device::FirstDraw> draw;
  if (record_ && !device.id().is_meta() && info_.draws_random_numbers(values_)) {
    const bool passable = info_.generator != OperatorInfo::kAbsent;
    const bool given = passable && values_[info_.generator].isGenerator();
    draw.emplace(
        given ? values_[info_.generator].toGenerator() : device::default_generator(device.id()),
        passable && info_.is_builtin);
    if (draw->stand_in().defined()) values_[info_.generator] = draw->stand_in();
    record_->generator = draw->state_before();
    // A custom kernel that was given no generator draws from the default one as it likes.
    if (given || (passable && info_.is_builtin)) record_->generator_argument = info_.generator;
  }

  std::optional<ConvolutionScope> convolution;
  if (stream_ && info_.has(kConvolution)) {
    const std::uint64_t key = engine_key();
    convolution.emplace(key, ConvolutionScope::Run::kFirst);
    if (record_) record_->engine_key = key;
  }

  if (!capturing_) timer_ = device.start_timer(known_);
  // A custom operator may have meant to catch a refusal.
  using Shortage = KernelScope::Shortage;
  fell_back_ = KernelScope(info_.trusted, record_ != nullptr)
                   .run([&] { results_ = kernel_(); },
                        info_.is_builtin ? Shortage::kOfDevice : Shortage::kRefusal);
}

void Call::finish() {
  device::Device& device = runtime_->device();
  device::CallStatistics& statistics = runtime_->call_statistics();
  // Reused, so that its vectors allocate nothing. The lock guards it.
  static auto& info = *new engine::CallInfo;
  c10::SmallVector<NewResult, 2> adoptable;
  Bytes result_bytes = 0;
  std::optional<engine::Nanos> time;
  try {
    if (!capturing_) time = device.stop_timer(timer_, signature_, statistics);
    wrap_aliases(results_);
    result_bytes = find_results(adoptable);
    runtime_->untracked().read_kernel(info.allocations);
    runtime_->limiter().count_overshoot();
    const auto learned = capturing_ ? known_ : statistics.add_call(signature_, result_bytes);
    if (!time && learned.timings > 0) time = learned.cost;
    info.cost = learned.timings > 0 ? learned.replay_cost()
                                    : runtime_->settings().profile->estimate(
                                          estimate_work(info_, tensors_, causal_, results_));
  } catch (...) {
    abandon();
    throw;
  }
  runtime_->scopes().unreported().compute_seconds += engine::to_seconds(time.value_or(info.cost));
  if (capturing_) note_graph_writes();

  info.name = info_.name;
  info.signature = signature_;
  info.replay_scratch = 0;
  info.untracked_results = result_bytes;
  if (runtime_->engine().is_traced()) tensors_.list_unmarked(info.constant_positions);
  if (record_ && is_worth_recording(adoptable)) {
    complete_record(adoptable, info);
  } else {
    runtime_->engine().end_call(inputs_, {}, info, {}, nullptr);
    hand_over_written();
    if (stream_ && !adoptable.empty()) pack_low(adoptable);
  }
  settle();
}

void Call::abandon() {
  runtime_->untracked().skip();
  runtime_->engine().abandon_call(inputs_);
  hand_over_written();  // The kernel may have got halfway.
  settle();
}

void Call::hand_over_written() {
  for (const Argument& argument : tensors_) {
    if (overwrites(argument)) runtime_->hand_over(*argument.marked);
  }
}

void Call::settle() {
  tensors_.unmark();
  record_.reset();
  for (engine::Value* value : std::exchange(new_externals_, {})) runtime_->engine().release(*value);
  runtime_->limiter().set_operator({});
  runtime_->leave();
}

}  // namespace dtr::overloads
