// Walks the tensors among an operator's boxed arguments or results.
#pragma once

#include <ATen/core/ivalue.h>

#include <span>

namespace dtr::replay {

struct Place {
  static constexpr int kWhole = -1;

  int argument;
  int element;  // Its index in a list, or kWhole.
};

// Calls visit(const at::Tensor&, Place) for each defined tensor, in order.
template <typename Visit>
void for_each_tensor(std::span<const c10::IValue> values, Visit&& visit) {
  for (int i = 0; i < std::ssize(values); ++i) {
    const c10::IValue& value = values[i];
    if (value.isTensor()) {
      if (value.toTensor().defined()) visit(value.toTensor(), Place{i, Place::kWhole});
    } else if (value.isList()) {
      const auto elements = value.toListRef();
      for (int j = 0; j < std::ssize(elements); ++j) {
        const c10::IValue& element = elements[j];
        if (!element.isTensor() && !element.isNone()) break;
        if (element.isTensor() && element.toTensor().defined()) {
          visit(element.toTensor(), Place{i, j});
        }
      }
    }
  }
}

inline void put_tensor(std::span<c10::IValue> values, Place place, at::Tensor tensor) {
  if (place.element == Place::kWhole) {
    values[place.argument] = std::move(tensor);
  } else {
    values[place.argument].toList().set(place.element, std::move(tensor));
  }
}

// A copy whose lists can be changed without changing the original's.
inline std::vector<c10::IValue> copy_values(std::span<const c10::IValue> values) {
  std::vector<c10::IValue> copy;
  copy.reserve(values.size());
  for (const c10::IValue& value : values) {
    copy.push_back(value.isList() ? c10::IValue(value.toList().copy()) : value);
  }
  return copy;
}

}  // namespace dtr::replay
