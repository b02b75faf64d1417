// Call: whether it can be replayed, and the making of its record.
#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include "checkpoint_tensor/convolutions.h"
#include "checkpoint_tensor/slot.h"
#include "device/cpu.h"
#include "overloads/call.h"

namespace dtr::overloads {
namespace {

using checkpoint_tensor::ByteRange;
using checkpoint_tensor::CheckpointTensorImpl;
using checkpoint_tensor::HeldInputs;
using checkpoint_tensor::holders;
using checkpoint_tensor::peek_storage;
using checkpoint_tensor::Slot;
using checkpoint_tensor::TensorArgument;

// A record copies a plain tensor of up to this size that its operator writes, such as running
// statistics, or that lies on the host while the operator runs elsewhere, such as a scalar.
constexpr Bytes kMaxCopiedBytes = Bytes{64} * 1024;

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

// Whether nothing else can reach the result or its memory, so that both can be replaced by ours.
bool is_adoptable(const c10::TensorImpl& impl) {
  c10::StorageImpl& storage = *peek_storage(impl);
  return is_ordinary(impl) && !impl.requires_grad() && !impl.is_wrapped_number() &&
         &typeid(storage) == &typeid(c10::StorageImpl) && storage.resizable() &&
         holders(impl) == 1 && holders(storage) == 1 &&
         (storage.device().is_meta() ||
          storage.allocator()->is_simple_data_ptr(storage._mutable_data_ptr_no_checks()));
}

}  // namespace

bool Call::can_record() const {
  const c10::Device device = runtime_->device().id();
  if (!runtime_->scopes().records(phase_.reads_checkpoints) || capturing_) return false;
  if (from_gradients_ || would_be_replayed_elsewhere()) return false;
  if (!info_.trusted || !info_.has_plain_arguments || info_.has(kNeverReplay) ||
      info_.has(kKeepsArguments) || info_.has(kTakesArguments)) {
    return false;
  }
  const checkpoint_tensor::Settings& settings = runtime_->settings();
  const bool may_have_results =
      info_.returns_new_tensors && (known_.calls == 0 || known_.results >= settings.min_bytes);
  const auto writes_checkpoint = [](const Argument& a) {
    return a.written && a.managed() != nullptr;
  };
  if (!may_have_results && !tensors_.any(writes_checkpoint)) return false;

  const auto cannot_be_held = [&](const Argument& argument) {
    if (!is_ordinary(argument.impl())) return true;
    if (argument.managed() != nullptr) return !argument.is_on(device);
    const bool is_small = argument.storage_bytes() <= kMaxCopiedBytes;
    if (!argument.is_on(device)) {
      // Moving more than a scalar to an accelerator makes the host wait, and would again in a
      // replay.
      const bool is_sent = stream_ && argument.impl().dim() > 0;
      return argument.written || !argument.is_on(c10::kCPU) || !is_small || is_sent;
    }
    if (argument.shape_only) return false;
    if (runtime_->device().is_written_by_graph(*argument.storage())) return true;
    // A storage that has been resized to nothing, for one.
    if (ByteRange::viewed_by(argument.impl()).end > argument.storage_bytes()) return true;
    return argument.written && !is_small;
  };
  // An exposed input is copied after the kernel, which may write it through another storage.
  const auto writes_plain = [](const Argument& a) { return a.written && a.managed() == nullptr; };
  const auto is_exposed = [&](const Argument& a) {
    return !a.written && a.is_on(device) && runtime_->held().is_exposed(a.tensor());
  };
  if (tensors_.any(writes_plain) && tensors_.any(is_exposed)) return false;
  return !tensors_.any(cannot_be_held) && !is_state_update() &&
         (settings.replay_nondeterministic || info_.is_reproducible(device, values_));
}

void Call::begin_record() {
  const c10::Device device = runtime_->device().id();
  record_ = std::make_unique<Record>(info_.handle, keys_, device, info_.is_pointwise);
  record_->stream = stream_;
  record_->signature = signature_;
  if (is_bound_to_thread()) {
    record_->thread = checkpoint_tensor::this_thread_number();
    record_->is_tuned = at::globalContext().benchmarkCuDNN();
    if (phase_.backward_task < 0) checkpoint_tensor::keep_backward_on_this_thread();
  }
  for (const c10::IValue& value : values_) {
    const bool is_argument =
        value.isTensor() && !value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
    record_->arguments.push_back(is_argument ? c10::IValue(at::Tensor()) : value);
  }
  EarlierTensors earlier;
  int last_list = -1;
  for (Argument& argument : tensors_) {
    c10::IValue& value = record_->arguments[argument.place.argument];
    const bool in_list = value.isList();
    if (in_list && std::exchange(last_list, argument.place.argument) != argument.place.argument) {
      value = value.toList().copy();
    }
    const bool on_device = argument.is_on(device);
    if (in_list || !on_device) {
      checkpoint_tensor::put_tensor(record_->arguments, argument.place,
                                    on_device ? at::Tensor() : copy_host_tensor(argument));
    }
    if (!on_device) continue;
    record_->tensors.emplace_back(argument.impl(), argument.place).same_as =
        earlier.find_or_add(argument.shape_only ? nullptr : &argument.impl());

    // A plain tensor that is about to be written is copied now, and once for all that share it.
    if (!argument.written || argument.input >= 0) continue;
    const int input = static_cast<int>(inputs_.size() + externals_.size());
    engine::Value& copy = runtime_->held().hold(argument.tensor(), /*shared=*/false);
    externals_.push_back(&copy);
    new_externals_.push_back(&copy);
    runtime_->held().copy(copy, {0, argument.storage_bytes()});
    record_->scratch_inputs.push_back(input);
    for (Argument& other : tensors_) {
      if (other.storage() == argument.storage() && !other.shape_only) other.input = input;
    }
  }
  // A replay gets a clone, and a generator's Python object must not be dropped under the lock.
  if (info_.generator != OperatorInfo::kAbsent) record_->arguments[info_.generator] = c10::IValue();
}

Bytes Call::find_results(c10::SmallVectorImpl<NewResult>& adoptable) {
  device::Device& device = runtime_->device();
  if (!info_.returns_new_tensors) return 0;
  const Bytes min_bytes = runtime_->settings().min_bytes;
  Bytes total = 0;
  int index = -1;
  checkpoint_tensor::for_each_tensor(results_, [&](const at::Tensor& result, Place place) {
    ++index;
    c10::TensorImpl& impl = *result.unsafeGetTensorImpl();
    c10::StorageImpl* storage = peek_storage(impl);
    if (storage == nullptr || storage->device() != device.id() ||
        impl.has_symbolic_sizes_strides()) {
      return;
    }
    // Some operators return an argument's storage without saying so.
    if (holders(*storage) > 1 || holders(impl) > 1) {
      if (tensors_.any([&](const Argument& a) { return a.storage() == storage; })) return;
    }
    device.notice(*storage);
    const auto bytes = static_cast<Bytes>(storage->nbytes());
    total += bytes;
    if (from_gradients_) mark_as_from_gradients(*storage);
    if (record_ && bytes > 0 && bytes >= min_bytes && is_adoptable(impl)) {
      adoptable.push_back({&impl, place, index});
    }
  });
  return total;
}

// Some kernels, such as slice_scatter's, read all of an argument's storage.
ByteRange Call::bytes_read(const Argument& argument) const {
  return info_.reads_only_views ? ByteRange::viewed_by(argument.impl())
                                : ByteRange{0, argument.storage_bytes()};
}

bool Call::is_worth_recording(std::span<const NewResult> adoptable) const {
  if (fell_back_) return false;
  Bytes gained = 0;
  for (const NewResult& result : adoptable) {
    gained += static_cast<Bytes>(peek_storage(*result.impl)->nbytes());
  }
  Bytes copied = 0;
  const TensorArgument* recorded = record_->tensors.begin();
  for (const Argument& argument : tensors_) {
    if (!argument.is_on(record_->device)) continue;
    const TensorArgument& before = *recorded++;
    // An out= argument that was resized.
    if (argument.written && !before.has_layout_of(argument.impl())) return false;
    if (overwrites(argument)) {
      const engine::Value* value = argument.marked->value;
      if (argument.storage() != argument.marked || value != inputs_[argument.input] ||
          value->bytes != argument.storage_bytes()) {
        return false;
      }
      gained += value->bytes;
    } else if (argument.input < 0 && !argument.shape_only &&
               before.same_as == TensorArgument::kDistinct &&
               runtime_->held().is_exposed(argument.tensor())) {
      copied += bytes_read(argument).size();
    }
  }
  return gained > copied;
}

// Returns the inputs that must be copied as soon as the call is recorded.
std::vector<std::pair<engine::Value*, ByteRange>> Call::hold_plain_inputs() {
  HeldInputs& held = runtime_->held();
  std::vector<std::pair<engine::Value*, ByteRange>> exposed;
  TensorArgument* recorded = record_->tensors.begin();
  for (Argument& argument : tensors_) {
    if (!argument.is_on(record_->device)) continue;
    if (recorded->same_as != TensorArgument::kDistinct) {
      argument.input = record_->tensors[recorded->same_as].input;
    } else if (argument.input < 0 && !argument.shape_only) {
      const bool is_exposed = held.is_exposed(argument.tensor());
      engine::Value* value = is_exposed ? nullptr : held.find(argument.storage());
      if (value == nullptr) {
        value = &held.hold(argument.tensor(), /*shared=*/!is_exposed);
        new_externals_.push_back(value);
      }
      if (is_exposed) exposed.emplace_back(value, bytes_read(argument));
      argument.input = static_cast<int>(inputs_.size() + externals_.size());
      externals_.push_back(value);
    }
    recorded++->input = argument.shape_only ? TensorArgument::kShapeOnly : argument.input;
  }
  return exposed;
}

void Call::complete_record(std::span<const NewResult> adoptable, engine::CallInfo& info) {
  const auto exposed = hold_plain_inputs();
  c10::SmallVector<engine::NewValue, 2> made;
  c10::SmallVector<CheckpointStorage*, 2> storages;
  const auto add = [&](const c10::intrusive_ptr<CheckpointStorage>& storage, int overwritten,
                       int result) {
    made.push_back({static_cast<Bytes>(storage->nbytes()), overwritten,
                    std::make_unique<Slot>(storage, stream_)});
    storages.push_back(storage.get());
    record_->results.push_back(result);
  };

  for (const Argument& argument : tensors_) {
    if (argument.written && argument.marked == nullptr)
      info.replay_scratch += argument.storage_bytes();
    if (!overwrites(argument)) continue;
    // A storage that two arguments share has lost its slot to the first.
    if (const auto storage = Slot::of(*inputs_[argument.input]).lock_storage()) {
      Slot::of(*inputs_[argument.input]).detach();
      add(storage, argument.input, Record::kNone);
    }
  }
  for (const NewResult& result : adoptable) {
    auto storage = c10::make_intrusive<CheckpointStorage>(*peek_storage(*result.impl), *runtime_);
    add(storage, -1, result.index);
    info.untracked_results -= made.back().bytes;
    runtime_->untracked().note_tracked(made.back().bytes);
    at::Tensor ours(CheckpointTensorImpl::make(*result.impl, c10::Storage(std::move(storage)),
                                               result.impl->version_counter()));
    checkpoint_tensor::put_tensor(results_, result.place, std::move(ours));
  }
  runtime_->engine().end_call(inputs_, externals_, info, made, std::move(record_));
  for (std::size_t i = 0; i < made.size(); ++i) storages[i]->value = made[i].value;

  try {
    for (const auto& [value, range] : exposed) runtime_->held().copy(*value, range);
  } catch (...) {
    // The inputs are still as they were, so the results can be had one last time.
    const auto finally = c10::make_scope_exit([&] { settle(); });
    for (CheckpointStorage* storage : storages) runtime_->keep(*storage);
    throw;
  }
}

}  // namespace dtr::overloads
