#include "overloads/recording.h"

#include "checkpoint_tensor/slot.h"
#include "device/cpu.h"
#include "overloads/accelerated.h"
#include "overloads/gradients.h"
#include "runtime/convolutions.h"
#include "runtime/modules.h"

namespace dtr::overloads {
namespace {

using checkpoint_tensor::ByteRange;
using checkpoint_tensor::HeldInputs;
using checkpoint_tensor::Slot;
using replay::TensorArgument;
using runtime::Verdict;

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

Recording::Recording(Call& call, const Circumstances& circumstances, const Values& inputs)
    : call_(call),
      circumstances_(circumstances),
      inputs_(inputs),
      recipe_(std::make_unique<replay::OperatorRecipe>(call.info.handle, call.info.name, call.keys,
                                                       circumstances.device,
                                                       call.info.is_pointwise)) {
  recipe_->stream = circumstances.stream;
  recipe_->module = runtime::this_threads_module().label;
  recipe_->signature = circumstances.signature;
  recipe_->convolution = describe_convolution(call, circumstances);
  if (recipe_->convolution.thread != 0 && !circumstances.position.in_backward) {
    runtime::keep_backward_on_this_thread();
  }
  note_arguments();
}

Recording::~Recording() {
  for (engine::Value* value : new_held_inputs_) circumstances_.runtime.ledger().release(*value);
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
    const bool on_device = argument.is_on(circumstances_.device);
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
  HeldInputs& held = circumstances_.runtime.held();
  held.find_intact(argument.storage());  // It becomes exposed if it was written unseen.
  if (!call_.is_exposed(argument, held)) return;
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
  HeldInputs& held = circumstances_.runtime.held();
  for (const Argument& argument : call_.tensors) {
    if (!argument.written || argument.input >= 0) continue;
    if (!circumstances_.runtime.limiter().make_room_for_copy(argument.storage_bytes()))
      return false;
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
  if (!circumstances_.device.is_cpu()) return;
  for (Exposed& input : exposed_) {
    // No copy would be made of an input that is larger than the results.
    const cost::CallStatistics::Entry& known = circumstances_.known;
    if (known.calls > 0 && known.results < input.range.size() && !call_.info.may_write) continue;
    input.digest = checkpoint_tensor::digest(input.range.bytes_in(*input.argument->storage()));
  }
}

Verdict Recording::review(const NewResults& found) {
  Bytes gained = found.adoptable_bytes;
  const TensorArgument* noted = recipe_->tensors.begin();
  for (const Argument& argument : call_.tensors) {
    if (!argument.is_on(circumstances_.device)) continue;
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
    if (circumstances_.device.is_cpu() && !input.digest) return Verdict::kExposedInput;
    to_copy += input.range.size();
  }
  return gained > to_copy ? Verdict::kRecorded : Verdict::kExposedInput;
}

void Recording::hold_plain_inputs() {
  HeldInputs& held = circumstances_.runtime.held();
  for (Exposed& input : exposed_) {
    input.value = held.find_copy(*input.argument->storage(), input.range);
    input.needs_copy = input.value == nullptr;
    if (input.needs_copy)
      input.value = new_held_inputs_.emplace_back(&held.hold_to_copy(input.argument->tensor()));
    input.argument->input = add_held_input(*input.value);
  }
  TensorArgument* noted = recipe_->tensors.begin();
  for (Argument& argument : call_.tensors) {
    if (!argument.is_on(circumstances_.device)) continue;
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
}

void Recording::complete(const NewResults& found, std::span<c10::IValue> results,
                         engine::CallInfo& info, engine::Way way, int gradient_depth) {
  hold_plain_inputs();
  c10::SmallVector<engine::NewValue, 2> made;
  const auto add = [&](const c10::intrusive_ptr<CheckpointStorage>& storage, int overwritten,
                       int result) {
    made.push_back({static_cast<Bytes>(storage->nbytes()), overwritten,
                    std::make_unique<Slot>(storage, circumstances_.stream), nullptr,
                    way == engine::Way::kBornEvicted});
    storage->gradient_depth = gradient_depth;
    if (gradient_depth > 0) mark_as_from_gradients(*storage, circumstances_);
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
  for (const NewResult& result : found.adoptable) {
    add(adopt(result, results, circumstances_.runtime.storages(),
              gradient_depth > 0 && circumstances_.runtime.engine().has_tiled_in_this_step()),
        -1, result.index);
  }
  info.untracked_results -= found.adoptable_bytes;
  circumstances_.runtime.ledger().end_call(inputs_, held_inputs_, info, made, std::move(recipe_),
                                           way == engine::Way::kWhole);
  for (std::size_t i = 0; i < made.size(); ++i) outputs_[i]->value = made[i].value;
}

void Recording::copy_exposed_inputs() {
  if (exposed_.empty()) return;
  runtime::Runtime& runtime = circumstances_.runtime;
  const auto copy_faithfully = [&](const Exposed& input) {
    if (input.needs_copy) {
      if (!runtime.limiter().make_room_for_copy(input.range.size() + runtime.device().alignment()))
        return false;
      runtime.held().copy(*input.value, input.range);
    }
    return !input.digest || HeldInputs::digest_of_copy(*input.value) == input.digest;
  };
  // The results must stay until we know that they can be had again.
  Values results;
  for (const CheckpointStorage* storage : outputs_)
    runtime.ledger().lock(*results.emplace_back(storage->value));
  bool copied = false;
  try {
    copied = std::ranges::all_of(exposed_, copy_faithfully);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the call can do without.
  }
  for (engine::Value* value : results) {
    runtime.ledger().unlock(*value);
    if (copied) continue;
    // One that was born evicted must be computed while its inputs are as the call found them.
    value->resident ? runtime.storages().keep_in_place(*value)
                    : runtime.storages().keep_all({value});
  }
}

}  // namespace dtr::overloads
