#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>
#include <span>

#include "overloads/quirks.h"
#include "replay/row_rules.h"

namespace dtr::overloads {

// All that a call needs to know of its operator, worked out once from the schema.
struct OperatorInfo {
  static constexpr int kAbsent = -1;

  enum class Treatment : std::uint8_t { kCall, kView, kDecompose };
  enum class Arithmetic : std::uint8_t { kLittle, kMatrixProduct, kConvolution, kAttention };

  explicit OperatorInfo(const c10::OperatorHandle& op);

  bool has(Quirk quirk) const { return (quirks & quirk) != 0; }
  // For these, `arguments` are the call's.
  bool writes(int argument, std::span<const c10::IValue> arguments) const {
    return may_write && writes_argument(argument, arguments);
  }
  bool draws_random_numbers(std::span<const c10::IValue> arguments) const;
  bool is_transposed(std::span<const c10::IValue> arguments) const;
  bool accumulates(std::span<const c10::IValue> arguments) const;
  bool is_reproducible(c10::Device device, std::span<const c10::IValue> arguments) const;

  c10::OperatorHandle handle;
  std::string_view name;    // "aten::add.Tensor"
  std::uint64_t name_hash;  // For a custom operator, of its schema: it may be defined anew.
  unsigned quirks;
  const replay::RowRule* row_rule = replay::find_row_rule(name);
  Treatment treatment = Treatment::kCall;
  Arithmetic arithmetic = Arithmetic::kLittle;
  bool is_backward;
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
  int weight = kAbsent;
  int transposed = kAbsent;
  int causal = kAbsent;
  int appended_keys = kAbsent;

 private:
  bool writes_argument(int argument, std::span<const c10::IValue> arguments) const;
};

}  // namespace dtr::overloads
