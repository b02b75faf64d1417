#include "overloads/by_rows.h"

#include <algorithm>

#include <ATen/Parallel.h>
#include <c10/core/impl/COW.h>
#include "device/raw_tensor.h"
#include "overloads/recording.h"
#include "runtime/modules.h"
#include "runtime/tiler.h"

namespace dtr::overloads {
namespace {

using replay::RowLayout;
using replay::RowRule;
using replay::TensorArgument;
using replay::TileChain;

constexpr Bytes kLeastBytesToTile = Bytes{256} << 10;
// Tiles take this part of a tensor's size in all, but no more than keeps a device busy.
constexpr Bytes kScratchParts = 8;
constexpr Bytes kTilesAtOnce = 12;  // In a usual chain, with the kernels' temporary ones.
constexpr Bytes kMostScratchOnCpu = Bytes{32} << 20;
constexpr Bytes kMostScratchOnAccelerator = Bytes{768} << 20;

Bytes bytes_of(const Argument& argument) { return static_cast<Bytes>(argument.tensor().nbytes()); }

// Under a limit that is far off, nothing that is small beside the room will ever be tiled. But a
// trace must show the same calls at any limit.
bool may_be_large(const Call& call, const Circumstances& at, const RowRule& rule) {
  constexpr Bytes kPartsOfTheRoom = 256;
  const Bytes least = at.runtime.engine().is_traced()
                          ? 0
                          : at.runtime.limiter().room_of_calm_step() / kPartsOfTheRoom;
  // These make a large result of small arguments.
  const bool may_widen = rule.rows_from != 0;
  return rule.kind == RowRule::Kind::kZeros || call.tensors.any([&](const Argument& a) {
    return is_ordinary(a.impl()) &&
           bytes_of(a) >= std::max(kLeastBytesToTile / 2, may_widen ? 0 : least);
  });
}

// Only where it is plain, and in memory's own order.
bool has_usual_options(const Call& call) {
  const auto& arguments = call.info.handle.schema().arguments();
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::string& name = arguments[i].name();
    const c10::IValue& value = call.values[i];
    if (value.isNone()) continue;
    if (name == "memory_format" && value.toMemoryFormat() != c10::MemoryFormat::Preserve &&
        value.toMemoryFormat() != c10::MemoryFormat::Contiguous) {
      return false;
    }
    if ((name == "layout" && value.toLayout() != c10::kStrided) ||
        (name == "pin_memory" && value.toBool()))
      return false;
    if (name == "normalized_shape" && value.toListRef().size() != 1) return false;
    // The CPU multiplies and adds in one step in its vectors, and not always in the rest.
    if (name == "alpha" && !value.toScalar().equal(1) && !value.toScalar().equal(1.0)) return false;
  }
  return true;
}

// A write must fill its storage, so that a tile of the one is a tile of the other.
bool writes_simply(const Call& call, const RowLayout& layout) {
  const Argument& target = call.tensors.front();
  const bool is_alone = std::ranges::count(call.tensors, target.storage(), &Argument::storage) == 1;
  return is_alone && target.impl().is_contiguous() && bytes_of(target) == target.storage_bytes() &&
         target.impl().numel() == layout.rows * layout.width &&
         std::cmp_equal(target.impl().dim(), layout.leading.size() + 1);
}

bool is_usual_float(c10::ScalarType type) {
  return type == c10::kFloat || type == c10::kBFloat16 || type == c10::kHalf ||
         type == c10::kDouble;
}

// Others, such as float8 and uint16, have few kernels and no rules of promotion.
bool has_usual_type(const Argument& argument) {
  const c10::ScalarType type = argument.tensor().scalar_type();
  return is_usual_float(type) || type == c10::kBool || type == c10::kByte ||
         (c10::isIntegralType(type, /*includeBool=*/false) && c10::isSignedType(type));
}

// Undefined unless it is a floating-point type, which rules out errors such as division by zero.
c10::ScalarType type_of_result(const Call& call, const RowRule& rule) {
  c10::ScalarType type = call.tensors.front().tensor().scalar_type();
  if (rule.kind == RowRule::Kind::kElementwise && !call.info.is_mutable) {
    type = c10::kBool;
    for (const Argument& argument : call.tensors) {
      if (argument.impl().dim() > 0)
        type = c10::promoteTypes(type, argument.tensor().scalar_type());
    }
  }
  if (rule.type != RowRule::kAbsent && !call.values[rule.type].isNone())
    type = call.values[rule.type].toScalarType();
  if (call.info.name.ends_with("softmax") && call.values[2].toBool()) type = c10::kFloat;
  return is_usual_float(type) ? type : c10::ScalarType::Undefined;
}

std::int64_t width_of_result(const Call& call, const RowLayout& layout) {
  for (const Argument& argument : call.tensors) {
    if (argument.place.argument == layout.rule->columns) return argument.impl().size(-1);
  }
  return layout.rule->reduces ? 1 : layout.width;
}

// Kernels copy an input that is not in the form they need.
Bytes workspace_of(const Call& call, const Circumstances& at, const RowRule& rule,
                   c10::ScalarType type) {
  Bytes bytes = 0;
  for (const Argument& argument : call.tensors) {
    const bool is_packed = rule.kind == RowRule::Kind::kAlongRows && !rule.reduces &&
                           !rule.checks_values && !argument.impl().is_contiguous();
    const bool is_cast = rule.kind == RowRule::Kind::kElementwise &&
                         rule.type == RowRule::kAbsent && at.device.is_cpu() &&
                         argument.tensor().is_floating_point() &&
                         argument.tensor().scalar_type() != type;
    if (rule.copies_input || is_packed || is_cast)
      bytes += argument.impl().numel() * static_cast<Bytes>(c10::elementSize(type));
  }
  return bytes;
}

// The call as a recipe whose inputs are its tensors on the device, in order.
std::unique_ptr<replay::OperatorRecipe> describe(const Call& call, const Circumstances& at) {
  auto recipe = std::make_unique<replay::OperatorRecipe>(
      call.info.handle, call.info.name, call.keys, at.device, call.info.is_pointwise);
  recipe->stream = at.stream;
  recipe->module = runtime::this_threads_module().label;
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
  const bool is_copy = call.info.name == "aten::clone" || call.info.name == "aten::_to_copy";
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

engine::RowInfo describe_rows(const Call& call, const Circumstances& at) {
  const RowRule* rule = call.info.row_rule;
  const bool is_any_size = at.runtime.engine().tiles_everything();
  if (rule == nullptr || at.capturing || !(is_any_size || may_be_large(call, at, *rule))) return {};
  c10::SmallVector<TensorArgument, 4> tensors;
  for (const Argument& argument : call.tensors) {
    if (!is_ordinary(argument.impl()) || !argument.is_on(at.device) || !has_usual_type(argument) ||
        c10::impl::cow::is_cow_data_ptr(argument.storage()->_mutable_data_ptr_no_checks()) ||
        checkpoint_tensor::ByteRange::viewed_by(argument.impl()).end > argument.storage_bytes()) {
      return {};
    }
    tensors.emplace_back(argument.impl(), argument.place);
  }
  // As in a recipe, where the tensors' places are empty.
  c10::SmallVector<c10::IValue, 8> options;
  for (const c10::IValue& value : call.values) {
    const bool is_number =
        value.isTensor() && value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
    options.push_back(!value.isTensor() ? value
                      : is_number       ? c10::IValue(value.toTensor().is_complex()
                                                          ? c10::Scalar(c10::complex<double>())
                                                          : c10::Scalar(0))
                                        : c10::IValue());
  }
  const auto layout = RowLayout::find(*rule, tensors, options, at.device, at::get_num_threads());
  if (!layout || !has_usual_options(call) ||
      (call.info.is_mutable && !writes_simply(call, *layout)))
    return {};
  const c10::ScalarType type = type_of_result(call, *rule);
  // An accelerator adds to one place with atomics, in any order.
  const bool may_race = at.stream && call.info.name.starts_with("aten::scatter_add") &&
                        call.values[2].toTensor().size(-1) != 1;
  if (type == c10::ScalarType::Undefined || may_race ||
      replay::differs_by_rows(call.info.name, *layout, tensors, at.device))
    return {};

  const std::int64_t width = width_of_result(call, *layout);
  const Bytes result = layout->rows * width * static_cast<Bytes>(c10::elementSize(type));
  Bytes extent = result;
  for (const Argument& argument : call.tensors) extent = std::max(extent, bytes_of(argument));
  const Bytes least_tile =
      layout->least_rows * layout->width *
      std::max<Bytes>(sizeof(float), static_cast<Bytes>(c10::elementSize(type)));
  const Bytes most_scratch = at.device.is_cpu() ? kMostScratchOnCpu : kMostScratchOnAccelerator;
  const Bytes scratch =
      std::max(std::min(extent / kScratchParts, most_scratch), kTilesAtOnce * least_tile);
  if ((extent < kLeastBytesToTile || scratch > extent) && !is_any_size) return {};
  const bool is_plain_already = call.info.is_mutable && !call.tensors.front().is_recomputable();
  return {.scratch_bytes = scratch,
          .result_bytes = width == layout->width && !is_plain_already ? result : 0,
          .whole_bytes = call.info.is_mutable ? 0 : result + workspace_of(call, at, *rule, type)};
}

int gradient_depth_of(const Call& call) {
  int depth = 0;
  for (const Argument& argument : call.tensors) {
    if (const CheckpointStorage* storage = argument.tracked())
      depth = std::max<int>(depth, storage->gradient_depth);
  }
  return depth + 1;
}

bool is_gradient_worth_recording(const Call& call, const Circumstances& at,
                                 const engine::RowInfo& rows) {
  constexpr Bytes kPartsForPlainInputs = 8;
  const engine::Engine& engine = at.runtime.engine();
  const runtime::Scopes& scopes = at.runtime.scopes();
  const bool may_pay =
      engine.limit() != engine::kNoLimit || scopes.any_logs() || engine.tiles_everything();
  const bool reads_much_plain = call.tensors.any([&](const Argument& a) {
    return !a.shape_only && a.tracked() == nullptr &&
           a.storage_bytes() > rows.result_bytes / kPartsForPlainInputs;
  });
  return at.position.in_backward && scopes.is_binding() && may_pay && !reads_much_plain &&
         rows.result_bytes >= std::max<Bytes>(at.runtime.limiter().min_bytes(), 1) &&
         std::cmp_less_equal(gradient_depth_of(call), engine::kLongestChain);
}

engine::CallByRows prepare_rows(const Call& call, const Circumstances& at, engine::RowInfo rows,
                                bool is_recorded) {
  const Argument& first = call.tensors.front();
  const bool writes_plain = call.info.is_mutable && !(is_recorded && first.is_recomputable());
  if (writes_plain) rows.result_bytes = 0;
  // With an input that others can write, recording may yet fail, and the result must exist by then.
  const bool reads_much_exposed = call.tensors.any([&](const Argument& a) {
    return a.tracked() == nullptr && !a.shape_only && bytes_of(a) > rows.result_bytes / 8 &&
           call.is_exposed(a, at.runtime.held());
  });
  rows.may_be_born_evicted =
      is_recorded && call.info.return_count == 1 && !reads_much_exposed &&
      rows.result_bytes >= std::max<Bytes>(at.runtime.limiter().min_bytes(), 1) &&
      (at.position.in_backward || !call.info.row_rule->checks_values);
  return {.rows = rows, .overwrites = call.info.is_mutable ? first.input : -1};
}

FirstRun run_by_rows(Call& call, const Circumstances& at, const engine::CallByRows& by_rows,
                     const Values& inputs, Recording* recording, runtime::RunningKernel& running) {
  runtime::Tiler tiler(at.runtime, by_rows.run, running);
  const std::unique_ptr<replay::OperatorRecipe> recipe = describe(call, at);
  std::vector<at::Tensor> results;
  if (recording != nullptr) {
    const locking::Unlocked unlocked;
    recording->digest_exposed_inputs();
  }
  if (by_rows.way == engine::Way::kBornEvicted) {
    const locking::Unlocked unlocked;
    const replay::RowCall kernel(*recipe);
    at::Tensor tile;
    replay::run_unseen(*recipe, [&] { tile = kernel.probe().front(); });
    results = {replay::lay_out_like(tile, kernel.layout(), c10::DataPtr(nullptr, at.device),
                                    at.runtime.device())};
  } else {
    std::vector<TileChain::Input> arguments;
    for (const Argument& argument : call.tensors) {
      const bool is_tracked = argument.input >= 0 && std::cmp_less(argument.input, inputs.size());
      arguments.push_back(is_tracked ? tiler.input_for(*inputs[argument.input], call.info.name)
                                     : plain_input(argument, at.device));
    }
    results = tiler.run(*recipe, std::move(arguments),
                        call.info.is_mutable ? 0 : by_rows.rows.result_bytes,
                        TileChain::Writes::kInPlace);
    if (at.device.is_cpu())
      at.runtime.costs().calls.add_timing(at.signature, tiler.time_of_last_call());
  }
  if (!call.info.is_mutable) keep_strides(call, results.front());
  const locking::Unlocked unlocked;  // The stack's tensors may have Python objects.
  if (call.info.is_mutable) results = {call.tensors.front().tensor()};
  const std::span<c10::IValue> given = call.kernel(&results);
  results.clear();
  return {.results = given};
}

}  // namespace dtr::overloads
