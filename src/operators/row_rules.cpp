#include "operators/row_rules.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/version.h>

#include <algorithm>
#include <string_view>
#include <unordered_map>

namespace dtr::operators {
namespace {

using Rules = std::unordered_map<std::string_view, RowRule>;

// What is assumed of a pointwise operator unless more is known.
constexpr RowRule kPointwise{
    .has_scalar_tail = true, .needs_contiguous = true, .may_copy_strides = true};

Rules make_rules() {
  using Kind = RowRule::Kind;
  Rules rules;
  const auto add = [&](const RowRule& rule, std::initializer_list<std::string_view> names) {
    for (const std::string_view name : names) rules[name] = rule;
  };
  // These round alike in any place of any layout.
  add({}, {"add.Tensor",
           "add.Scalar",
           "add_.Tensor",
           "sub.Tensor",
           "sub.Scalar",
           "sub_.Tensor",
           "rsub.Scalar",
           "mul.Tensor",
           "mul.Scalar",
           "mul_.Tensor",
           "div.Tensor",
           "div.Scalar",
           "div_.Tensor",
           "neg",
           "abs",
           "sgn",
           "sign",
           "bitwise_and.Tensor",
           "bitwise_or.Tensor",
           "bitwise_not",
           "exp",
           "exp_",
           "log",
           "sqrt",
           "tanh",
           "tanh_",
           "xlogy.Tensor",
           "relu",
           "masked_fill.Scalar",
           "masked_fill_.Scalar",
           "where.self",
           "clone",
           "_to_copy"});
  rules["_to_copy"].type = 1;
  add({.temporaries = 1}, {"log_sigmoid_forward"});
  add({.buffer = 2, .may_copy_strides = true}, {"log_sigmoid_backward"});
  add({.is_predicate = true},
      {"eq.Tensor", "eq.Scalar", "ne.Tensor", "ne.Scalar", "lt.Tensor", "lt.Scalar", "le.Tensor",
       "le.Scalar", "gt.Tensor", "gt.Scalar", "ge.Tensor", "ge.Scalar", "logical_and", "logical_or",
       "logical_xor", "logical_not"});
  add({.is_predicate = true, .may_copy_strides = true},
      {"isnan", "isinf", "isposinf", "isneginf", "signbit"});
  add({.has_scalar_tail = true},
      {"tanh_backward", "sigmoid", "sigmoid_backward", "silu", "silu_backward", "pow.Tensor_Scalar",
       "rsqrt", "clamp", "threshold_backward"});
  // These lack the tag, in some releases at least.
  add(kPointwise, {"softplus_backward", "elu_backward", "leaky_relu", "leaky_relu_backward",
                   "hardtanh_backward", "hardsigmoid_backward", "hardswish", "hardswish_backward",
                   "mish_backward", "softshrink_backward", "hardshrink_backward", "rsub.Tensor"});

  // In torch 2.11, though not in 2.16, two losses allocate their terms twice.
  constexpr int kSecondTerms = TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 16 ? 1 : 0;
  add({.reduction = 2, .temporaries = kSecondTerms}, {"mse_loss"});
  add({.reduction = 2,
       .has_scalar_tail = true,
       .may_copy_strides = true,
       .temporaries = kSecondTerms},
      {"smooth_l1_loss"});
  add({.reduction = 2, .has_scalar_tail = true, .may_copy_strides = true}, {"huber_loss"});
  add({.reduction = 4, .temporaries = 1}, {"binary_cross_entropy_with_logits"});
  add({.reduction = 3, .may_copy_strides = true, .checks_values = true}, {"binary_cross_entropy"});
  add({.mean_of_loss = 3, .is_squared_error = true}, {"mse_loss_backward"});
  add({.mean_of_loss = 3, .has_scalar_tail = true, .may_copy_strides = true},
      {"smooth_l1_loss_backward", "huber_loss_backward"});
  add({.mean_of_loss = 4, .may_copy_strides = true}, {"binary_cross_entropy_backward"});

  add({.kind = Kind::kAlongRows, .dim = 1, .half_to_float = 2}, {"_softmax", "_log_softmax"});
  add({.kind = Kind::kAlongRows, .dim = 2, .type = 3},
      {"_softmax_backward_data", "_log_softmax_backward_data"});
  add({.kind = Kind::kAlongRows, .dim = 1, .type = 3, .reduces = true, .adds_up = true},
      {"sum.dim_IntList", "mean.dim"});
  add({.kind = Kind::kAlongRows, .type = 1, .reduces = true, .adds_up = true}, {"sum", "mean"});
  rules["mean.dim"].is_mean = rules["mean"].is_mean = true;
  add({.kind = Kind::kAlongRows, .dim = 1, .reduces = true, .temporaries = 1}, {"logsumexp"});
  add({.kind = Kind::kAlongRows, .dim = 1, .reduces = true}, {"amax", "amin", "argmax", "max.dim"});
  add({.kind = Kind::kAlongRows, .dim = 1, .columns = 2, .checks_values = true}, {"gather"});
  add({.kind = Kind::kAlongRows, .dim = 1, .checks_values = true, .racy_index = 2},
      {"scatter_add", "scatter_add_"});
  add({.kind = Kind::kAlongRows}, {"native_layer_norm"});

  add({.kind = Kind::kLoss, .reduces = true, .checks_values = true}, {"nll_loss_forward"});
  add({.kind = Kind::kLossBackward, .rows_from = 1, .checks_values = true}, {"nll_loss_backward"});
  add({.kind = Kind::kZeros, .rows_from = 1, .type = 2}, {"new_zeros"});
  add({.kind = Kind::kSliceBackward, .rows_from = 1, .dim = 2}, {"slice_backward"});
  add({.kind = Kind::kProduct}, {"mm", "addmm"});
  add({.kind = Kind::kProduct, .is_batched = true}, {"bmm"});
  return rules;
}

// Not the forms with `out`, nor those that draw, nor `equal`, which returns no tensor.
bool is_plainly_pointwise(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const auto is_tensor = [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType;
  };
  return op.hasTag(at::Tag::pointwise) && !op.hasTag(at::Tag::nondeterministic_seeded) &&
         std::ranges::none_of(schema.arguments(), &c10::Argument::is_out) &&
         !schema.returns().empty() && std::ranges::all_of(schema.returns(), is_tensor);
}

}  // namespace

const RowRule* find_row_rule(const c10::OperatorHandle& op) {
  static const Rules& rules = *new Rules(make_rules());
  constexpr std::string_view kSpace = "aten::";
  const std::string name = c10::toString(op.operator_name());
  if (!name.starts_with(kSpace)) return nullptr;
  const auto found = rules.find(std::string_view(name).substr(kSpace.size()));
  if (found != rules.end()) return &found->second;
  return is_plainly_pointwise(op) ? &kPointwise : nullptr;
}

}  // namespace dtr::operators
