#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>
#include <limits>
#include <span>

#include "operators/quirks.h"
#include "operators/row_rules.h"

namespace dtr::operators {

// All that a call needs to know of its operator, worked out once from the schema.
struct OperatorInfo {
  static constexpr int kAbsent = -1;

  enum class Treatment : std::uint8_t { kCall, kView, kDecompose };

  explicit OperatorInfo(const c10::OperatorHandle& op);

  static bool is_set(int position, std::span<const c10::IValue> arguments) {
    return position != kAbsent && arguments[position].isBool() && arguments[position].toBool();
  }

  bool has(Quirk quirk) const { return (quirks & quirk) != 0; }
  // For these, `arguments` are the call's.
  bool writes(int argument, std::span<const c10::IValue> arguments) const {
    return may_write && writes_argument(argument, arguments);
  }
  // Whether the argument is a factor of a product, which autograd saves for the other's gradient.
  bool multiplies_by(int argument) const { return argument >= first_factor; }
  bool draws_random_numbers(std::span<const c10::IValue> arguments) const;
  bool is_transposed(std::span<const c10::IValue> arguments) const;
  bool accumulates(std::span<const c10::IValue> arguments) const;
  // Whether it may go on using its arguments' memory after it has returned.
  bool outlasts_its_call() const { return has(kKeepsArguments) || has(kTakesArguments); }
  // Whether it is a product, a convolution or attention, as a layer of a model is.
  bool is_heavy() const {
    return (quirks & (kMatrixProductWork | kConvolutionWork | kAttentionWork)) != 0;
  }

  c10::OperatorHandle handle;
  std::string_view name;    // "aten::add.Tensor"
  std::uint64_t name_hash;  // For a custom operator, of its schema: it may be defined anew.
  Quirks quirks;
  const RowRule* row_rule = find_row_rule(handle);
  Treatment treatment = Treatment::kCall;
  bool is_builtin;
  bool is_mutable;
  bool is_pointwise;
  // Whether it is known to read no byte of a storage that lies outside its argument.
  bool reads_only_views;
  std::size_t argument_count;
  std::size_t return_count;
  // Whether it returns a tensor that is none of its arguments.
  bool returns_new_tensors = false;
  // Whether all its arguments are tensors or values that cannot change.
  bool has_plain_arguments = true;
  // Custom operators are replayed only if they are known to be pure, or after allow_replay.
  std::atomic<bool> trusted;
  // On accelerators, Python code that nobody has checked has replaced its kernel.
  std::atomic<bool> has_unknown_kernel = false;
  bool seeded;
  bool may_write = false;
  std::vector<bool> declared_writes;
  std::vector<bool> hidden_writes;

  // The positions of arguments that matter to us.
  int generator = kAbsent;
  int device = kAbsent;
  int training = kAbsent;
  int dropout = kAbsent;
  int dtype = kAbsent;
  int source = kAbsent;
  int index = kAbsent;
  int accumulate = kAbsent;
  int replacement = kAbsent;
  int selected = kAbsent;
  int weight = kAbsent;
  int transposed = kAbsent;
  int causal = kAbsent;
  int appended_keys = kAbsent;
  int gradients = kAbsent;
  int gradient_scale = kAbsent;
  int first_factor = std::numeric_limits<int>::max();

 private:
  bool writes_argument(int argument, std::span<const c10::IValue> arguments) const;
};

}  // namespace dtr::operators
