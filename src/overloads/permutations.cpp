#include "overloads/permutations.h"

#include "overloads/overlap.h"
#include "replay/operator_recipe.h"

namespace dtr::overloads {
namespace {

// A write makes a new value with another producer, so this one still holds what the sort returned.
bool is_order_of_a_vector(const engine::Value& value) {
  if (value.producer == nullptr) return false;
  const std::string_view name = value.producer->name;
  if (name != "aten::sort" && name != "aten::sort.stable") return false;
  const engine::Operator& sort = *value.producer;
  const auto& recipe = static_cast<const replay::OperatorRecipe&>(replay::Recipe::of(sort));
  constexpr int kIndices = 1;  // Among its results.
  return recipe.tensors.front().layout.size() == 1 &&
         sort.outputs[sort.outputs.size() - 1].value == &value && recipe.results.back() == kIndices;
}

bool is_part_of_a_permutation(const Argument& index) {
  return index.tracked() != nullptr && index.tensor().scalar_type() == c10::kLong &&
         index.impl().is_contiguous() && !index.impl().is_neg() &&
         is_order_of_a_vector(*index.tracked()->value);
}

}  // namespace

bool scatters_by_permutation(const Call& call) {
  if (!call.info.has(kRacesOnlyOnRepeatedIndices)) return false;
  const auto is_index = [&](const Argument& a) { return a.place.argument == call.info.index; };
  return std::ranges::count_if(call.tensors, is_index) == 1 &&
         is_part_of_a_permutation(*std::ranges::find_if(call.tensors, is_index)) &&
         !call.info.accumulates(call.values) && !has_overlapping_writes(call.info, call.values);
}

}  // namespace dtr::overloads
