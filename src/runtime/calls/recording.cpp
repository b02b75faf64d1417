#include "runtime/calls/recording.h"

#include "checkpoint_tensor/digest.h"
#include "device/cpu.h"
#include "runtime/calls/accelerated.h"
#include "runtime/inputs/coverage.h"
#include "runtime/scope/interception.h"
#include "runtime/scope/modules.h"
#include "runtime/tiles/row_planner.h"

namespace dtr::runtime {
namespace {

using checkpoint_tensor::ByteRange;
using replay::TensorArgument;

at::Tensor copy_host_tensor(const Argument& argument) {
  const device::Uncounted uncounted;
  const Bytes bytes = argument.storage_bytes();
  return TensorArgument(argument.impl(), argument.place)
      .rebuild({c10::Storage::use_byte_size_t(), static_cast<std::size_t>(bytes),
                device::cpu().copy(argument.storage()->data(), bytes, 0)});
}

// Finds the tensors that a call is given more than once. A list may have thousands.
class EarlierTensors {
 public:
  // The tensor's place among those added before, or kDistinct. Null is always distinct.
  int find_or_add(const c10::TensorImpl* tensor) {
    const int place = count_++;
    if (tensor == nullptr) return TensorArgument::kDistinct;
    for (int i = 0; i < std::min(place, kFew); ++i) {
      if (first_[i] == tensor) return i;
    }
    if (place < kFew) {
      first_[place] = tensor;
      return TensorArgument::kDistinct;
    }
    if (!rest_) rest_.emplace();
    const auto [found, is_new] = rest_->emplace(tensor, place);
    return is_new ? TensorArgument::kDistinct : found->second;
  }

 private:
  static constexpr int kFew = 8;

  int count_ = 0;
  std::array<const c10::TensorImpl*, kFew> first_{};
  std::optional<ska::flat_hash_map<const c10::TensorImpl*, int>> rest_;
};

}  // namespace

Recording::Recording(const Parts& parts, Call& call, const Circumstances& at, const Values& inputs)
    : parts_(parts), call_(call), at_(at), inputs_(inputs),
      recipe_(std::make_unique<replay::OperatorRecipe>(call.info.handle, call.info.name, call.keys,
                                                       at.device, call.info.is_pointwise)) {
  recipe_->stream = at.stream;
  recipe_->module = this_threads_module().label;
  recipe_->signature = at.signature;
  recipe_->convolution = describe_convolution(call, at, parts.scopes.settings());
  recipe_->makes_blank = call.info.has(Quirk::kMakesBlank) && !call.info.is_mutable;
  recipe_->sorts_a_vector = call.info.has(Quirk::kSorts) && !call.info.is_mutable &&
                            call.tensors.front().impl().dim() == 1;
  if ((recipe_->convolution.thread != 0 || call.info.has(Quirk::kBuiltPerThread)) &&
      !at.position.in_backward)
    run_backward_on_this_thread();
  note_arguments();
}

Recording::~Recording() {
  for (engine::Value* value : new_held_inputs_) parts_.ledger.release(*value);
}

// The recipe gets the values of all arguments but the tensors, and the layouts of those.
void Recording::note_arguments() {
  for (const c10::IValue& value : call_.values) {
    const bool is_tensor =
        value.isTensor() && !value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
    // A replay gets a clone of the generator, and the program's own may have a Python object.
    recipe_->arguments.push_back(is_tensor             ? c10::IValue(at::Tensor())
                                 : value.isGenerator() ? c10::IValue()
                                                       : value);
  }
  EarlierTensors earlier;
  int last_list = -1;
  for (Argument& argument : call_.tensors) {
    c10::IValue& value = recipe_->arguments[argument.place.argument];
    const bool in_list = value.isList();
    if (in_list && std::exchange(last_list, argument.place.argument) != argument.place.argument) {
      value = value.toList().copy();
    }
    const bool on_device = argument.is_on(at_.device);
    if (in_list || !on_device) {
      replay::put_tensor(recipe_->arguments, argument.place,
                         on_device ? at::Tensor() : copy_host_tensor(argument));
    }
    if (!on_device) continue;
    TensorArgument& noted = recipe_->tensors.emplace_back(argument.impl(), argument.place);
    noted.same_as = earlier.find_or_add(argument.shape_only ? nullptr : &argument.impl());
    if (noted.same_as == TensorArgument::kDistinct) note_if_exposed(argument);
  }
}

void Recording::note_if_exposed(Argument& argument) {
  if (argument.input >= 0 || argument.shape_only || argument.written) return;
  HeldInputs& held = parts_.held;
  held.find_intact(argument.storage());  // It becomes exposed if it was written unseen.
  if (!is_exposed(call_, argument, held)) return;
  // Some kernels, such as slice_scatter's, read all of an argument's storage.
  exposed_.push_back({&argument, call_.info.reads_only_views
                                     ? ByteRange::viewed_by(argument.impl())
                                     : ByteRange{0, argument.storage_bytes()}});
}

int Recording::add_held_input(engine::Value& value) {
  held_inputs_.push_back(&value);
  return static_cast<int>(inputs_.size() + held_inputs_.size()) - 1;
}

bool Recording::copy_written_inputs() {
  HeldInputs& held = parts_.held;
  for (const Argument& argument : call_.tensors) {
    if (!argument.written || argument.input >= 0) continue;
    if (!parts_.limiter.make_room_for_copy(argument.storage_bytes())) return false;
    engine::Value& copy = *new_held_inputs_.emplace_back(&held.hold_to_copy(argument.tensor()));
    held.copy(copy, {0, argument.storage_bytes()});
    const int input = recipe_->scratch_inputs.emplace_back(add_held_input(copy));
    for (Argument& other : call_.tensors) {
      if (other.storage() == argument.storage() && !other.shape_only) other.input = input;
    }
  }
  return true;
}

// Another process may write while the kernel runs. The copy is then not what the kernel has read.
void Recording::digest_exposed_inputs() {
  if (!at_.device.is_cpu()) return;
  for (Exposed& input : exposed_) {
    // No copy would be made of an input that is larger than the results.
    const cost::CallStatistics::Entry& known = at_.known;
    if (known.calls > 0 && known.results < input.range.size() && !call_.info.may_write) continue;
    input.digest = checkpoint_tensor::digest(input.range.bytes_in(*input.argument->storage()));
  }
}

Verdict Recording::review(const NewResults& found) {
  Bytes gained = found.trackable_bytes;
  const TensorArgument* noted = recipe_->tensors.begin();
  for (const Argument& argument : call_.tensors) {
    if (!argument.is_on(at_.device)) continue;
    const TensorArgument& before = *noted++;
    if (argument.written && !before.has_layout_of(argument.impl())) return Verdict::kResized;
    if (!argument.is_overwritten()) continue;
    const engine::Value* value = argument.granted->value;
    if (value != inputs_[argument.input]) return Verdict::kConcurrentWrite;
    if (argument.storage() != argument.granted || value->bytes != argument.storage_bytes()) {
      return Verdict::kResized;
    }
    gained += value->bytes;
  }
  if (gained == 0) return Verdict::kSmall;

  Bytes to_copy = 0;
  for (const Exposed& input : exposed_) {
    if (at_.device.is_cpu() && !input.digest) return Verdict::kExposedInput;
    to_copy += input.range.size();
  }
  if (gained <= to_copy) return Verdict::kExposedInput;
  try {
    const locking::Interference interference;
    const Verdict verdict = take_fingerprints(gained);
    // Their allocations may have let another thread in, after which the checks above do not hold.
    return interference.has_happened() && call_.info.may_write ? Verdict::kConcurrentWrite
                                                               : verdict;
  } catch (const std::exception&) {
    return Verdict::kNoRoomForCopy;  // The kernel has run, so the call must not fail any more.
  }
}

Verdict Recording::take_fingerprints(std::optional<Bytes> result_bytes) {
  InputChecks& checks = parts_.checks;
  const TensorArgument* noted = recipe_->tensors.begin();
  for (const Argument& argument : call_.tensors) {
    if (!argument.is_on(at_.device)) continue;
    if (noted++->same_as != TensorArgument::kDistinct || argument.input >= 0 ||
        argument.shape_only ||
        std::ranges::find(exposed_, &argument, &Exposed::argument) != exposed_.end()) {
      continue;
    }
    const bool weight = parts_.roles.is_weight(argument.tensor());
    const auto coverage = find_coverage(call_, argument, weight);
    if (!coverage) continue;
    auto fingerprint = checks.find(*argument.storage(), *coverage);
    if (!fingerprint && result_bytes && is_too_large_to_check(*coverage, *result_bytes))
      return Verdict::kLargeInput;
    if (at_.device.is_meta()) continue;
    if (!fingerprint) fingerprint = checks.take(*argument.storage(), *coverage, weight);
    recipe_->fingerprints.emplace_back(TensorArgument::kShapeOnly, std::move(fingerprint));
    fingerprinted_.push_back(&argument);
  }
  return Verdict::kRecorded;
}

void Recording::hold_plain_inputs() {
  HeldInputs& held = parts_.held;
  for (Exposed& input : exposed_) {
    input.value = held.find_copy(*input.argument->storage(), input.range);
    input.needs_copy = input.value == nullptr;
    if (input.needs_copy)
      input.value = new_held_inputs_.emplace_back(&held.hold_to_copy(input.argument->tensor()));
    input.argument->input = add_held_input(*input.value);
  }
  TensorArgument* noted = recipe_->tensors.begin();
  for (Argument& argument : call_.tensors) {
    if (!argument.is_on(at_.device)) continue;
    if (noted->same_as != TensorArgument::kDistinct) {
      argument.input = recipe_->tensors[noted->same_as].input;
    } else if (argument.input < 0 && !argument.shape_only) {
      engine::Value* value = held.find(argument.storage());
      if (value == nullptr)
        value = new_held_inputs_.emplace_back(&held.hold_in_place(argument.tensor()));
      argument.input = add_held_input(*value);
    }
    noted++->input = argument.shape_only ? TensorArgument::kShapeOnly : argument.input;
  }
  for (std::size_t i = 0; i < fingerprinted_.size(); ++i)
    recipe_->fingerprints[i].first = fingerprinted_[i]->input;
}

void Recording::complete(const NewResults& found, std::span<c10::IValue> results,
                         engine::CallInfo& info, engine::Way way) {
  const int gradient_depth = at_.follows_from_gradients ? gradient_depth_of(call_) : 0;
  if (gradient_depth > 0) parts_.gradients.note_recorded();
  hold_plain_inputs();
  c10::SmallVector<engine::NewValue, 2> made;
  const auto add = [&](const c10::intrusive_ptr<CheckpointStorage>& storage, int overwritten,
                       int result) {
    made.push_back({static_cast<Bytes>(storage->nbytes()), overwritten,
                    std::make_unique<Slot>(*storage, at_.stream), nullptr,
                    way == engine::Way::kBornEvicted});
    storage->gradient_depth = gradient_depth;
    if (gradient_depth > 0) parts_.gradients.mark(*storage, at_);
    outputs_.push_back(storage.get());
    recipe_->results.push_back(result);
  };
  for (const Argument& argument : call_.tensors) {
    if (argument.written && !argument.is_overwritten())
      info.replay_scratch += argument.storage_bytes();
    if (!argument.is_overwritten()) continue;
    // A storage that two arguments share has lost its slot to the first.
    if (const auto storage = Slot::of(*inputs_[argument.input]).lock_storage()) {
      Slot::of(*inputs_[argument.input]).detach();
      add(storage, argument.input, replay::Recipe::kInPlace);
    }
  }
  for (const NewResult& result : found.trackable) {
    add(make_checkpoint_tensor(result, results, parts_.storages,
                               gradient_depth > 0 && !info.rows.waits &&
                                   parts_.engine.tiling().may_tile(result.bytes)),
        -1, result.index);
  }
  info.untracked_results -= found.trackable_bytes;
  parts_.ledger.end_call(inputs_, held_inputs_, info, made, std::move(recipe_),
                         way == engine::Way::kWhole);
  for (std::size_t i = 0; i < made.size(); ++i) outputs_[i]->value = made[i].value;
}

void Recording::copy_exposed_inputs() {
  if (exposed_.empty()) return;
  const auto copy_faithfully = [&](const Exposed& input) {
    if (input.needs_copy) {
      if (!parts_.limiter.make_room_for_copy(input.range.size() + parts_.device.alignment()))
        return false;
      parts_.held.copy(*input.value, input.range);
    }
    return !input.digest || HeldInputs::digest_of_copy(*input.value) == input.digest;
  };
  // The results must stay until we know that they can be had again.
  Values results;
  for (const CheckpointStorage* storage : outputs_)
    parts_.engine.residency().lock(*results.emplace_back(storage->value));
  bool copied = false;
  try {
    copied = std::ranges::all_of(exposed_, copy_faithfully);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the call can do without.
  }
  for (engine::Value* value : results) {
    parts_.engine.residency().unlock(*value);
    if (copied) continue;
    // One that was born evicted must be computed while its inputs are as the call found them.
    value->is_resident() ? parts_.storages.keep_in_place(*value)
                         : parts_.storages.keep_all({value});
  }
}

}  // namespace dtr::runtime
