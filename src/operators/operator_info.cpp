#include "operators/operator_info.h"

#include <algorithm>
#include <utility>

#include "engine/trace.h"

namespace dtr::operators {
namespace {

using c10::TypeKind;

const c10::Type& innermost(const c10::Type& type) {
  const bool wraps = type.kind() == TypeKind::OptionalType || type.kind() == TypeKind::ListType;
  return wraps ? innermost(*type.containedType(0)) : type;
}

bool holds_tensors(const c10::Argument& argument) {
  return innermost(*argument.type()).kind() == TypeKind::TensorType;
}

bool is_plain(TypeKind kind) {
  constexpr std::array kKinds{
      TypeKind::TensorType,    TypeKind::IntType,    TypeKind::FloatType,  TypeKind::BoolType,
      TypeKind::ComplexType,   TypeKind::NumberType, TypeKind::StringType, TypeKind::DeviceObjType,
      TypeKind::GeneratorType, TypeKind::SymIntType, TypeKind::NoneType};
  return std::ranges::find(kKinds, kind) != kKinds.end();
}

bool is_written(const c10::Argument& argument) {
  const c10::AliasInfo* alias = argument.alias_info();
  if (alias == nullptr) return false;
  const auto& elements = alias->containedTypes();
  return alias->isWrite() ||
         std::ranges::any_of(elements, [](const auto& element) { return element.isWrite(); });
}

}  // namespace

OperatorInfo::OperatorInfo(const c10::OperatorHandle& op)
    : handle(op), name(engine::intern(c10::toString(op.operator_name()))),
      name_hash(std::hash<std::string>()(name.starts_with("aten::") ? std::string(name)
                                                                    : c10::str(op.schema()))),
      quirks(quirks_of(op.operator_name().name)), is_builtin(name.starts_with("aten::")),
      is_mutable(op.schema().is_mutable()),
      is_pointwise(is_builtin && op.hasTag(at::Tag::pointwise)),
      reads_only_views(is_pointwise || is_heavy() || has(kReadsOnlyViews)),
      argument_count(op.schema().arguments().size()), return_count(op.schema().returns().size()),
      trusted(is_builtin),
      // Custom operators need not say that they draw.
      seeded(!is_builtin || op.hasTag(at::Tag::nondeterministic_seeded)) {
  const c10::FunctionSchema& schema = op.schema();
  if (has(kMultiplies) || has(kConvolution) || !is_builtin) first_factor = 0;
  if (has(kAddsToProduct)) first_factor = 1;
  for (int i = 0; std::cmp_less(i, argument_count); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    const std::string& label = argument.name();
    const TypeKind kind = innermost(*argument.type()).kind();
    has_plain_arguments = has_plain_arguments && is_plain(kind);
    const bool is_attention = has(kWritesAttentionBuffers);
    declared_writes.push_back(
        has(kTakesArguments) ||
        (is_attention && (label == "out" || label == "out_" || label == "scheduler_metadata")) ||
        (is_written(argument) && !has(kKeepsArguments)));
    hidden_writes.push_back(
        (has(kWritesStatistics) && (label == "running_mean" || label == "running_var")) ||
        (has(kWritesWorkspace) && (label.starts_with("reserve") || label == "workspace")) ||
        (is_attention && (label == "k" || label == "v")));
    if (is_attention && label == "k_new") appended_keys = i;
    may_write = may_write || declared_writes.back() || hidden_writes.back();
    if (kind == TypeKind::GeneratorType) generator = i;
    if (kind == TypeKind::DeviceObjType) device = i;
    if (!is_builtin) continue;
    if (label == "training") training = i;
    if (label == "dropout_p") dropout = i;
    if (label == "dtype") dtype = i;
    if (label == "value" || label == "values" || label == "src") source = i;
    if (label == "index" || label == "indices") index = i;
    if (label == "accumulate" || label == "reduce") accumulate = i;
    if (label == "replacement") replacement = i;
    if (label == "k" || label == "num_samples") selected = i;
    if (label == "weight") weight = i;
    if (label == "transposed") transposed = i;
    if (label == "is_causal") causal = i;
    if (label == "grads" && has(kWritesOnlyScaledGradients)) gradients = i;
    if (label == "grad_scale") gradient_scale = i;
  }

  bool returns_views = false;
  for (const c10::Argument& result : schema.returns()) {
    if (!holds_tensors(result)) continue;
    returns_new_tensors = returns_new_tensors || result.alias_info() == nullptr;
    returns_views = returns_views || (result.alias_info() != nullptr && !is_written(result));
  }
  // Only PyTorch's own views are trusted not to look at the data.
  if (!is_builtin || outlasts_its_call() || has(kNeverReplay)) return;
  if (op.hasTag(at::Tag::inplace_view) ||
      (!schema.is_mutable() && (has(kTouchesNoData) || (returns_views && !returns_new_tensors)))) {
    treatment = Treatment::kView;
  } else if (has(kDecomposes)) {
    treatment = Treatment::kDecompose;
  }
}

bool OperatorInfo::writes_argument(int argument, std::span<const c10::IValue> arguments) const {
  if (argument == gradients && arguments[gradient_scale].isNone()) return false;
  if (declared_writes[argument] || !hidden_writes[argument]) return declared_writes[argument];
  if (appended_keys != kAbsent) return !arguments[appended_keys].isNone();
  return training == kAbsent || is_set(training, arguments);
}

bool OperatorInfo::draws_random_numbers(std::span<const c10::IValue> arguments) const {
  return seeded && !(dropout != kAbsent && arguments[dropout].isDouble() &&
                     arguments[dropout].toDouble() == 0);
}

bool OperatorInfo::is_transposed(std::span<const c10::IValue> arguments) const {
  return is_set(transposed, arguments) || has(kTransposed);
}

bool OperatorInfo::accumulates(std::span<const c10::IValue> arguments) const {
  return accumulate != kAbsent &&
         (arguments[accumulate].isString() || is_set(accumulate, arguments));
}

}  // namespace dtr::operators
