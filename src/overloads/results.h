// A kernel's new results, and their adoption as checkpoint tensors.
#pragma once

#include "overloads/call.h"

namespace dtr::overloads {

struct NewResult {
  c10::TensorImpl* impl;
  Place place;
  int index;  // Among the result tensors.

  Bytes bytes() const {
    return static_cast<Bytes>(checkpoint_tensor::peek_storage(*impl)->nbytes());
  }
};

struct NewResults {
  Bytes bytes = 0;                           // Of all that are on the device.
  c10::SmallVector<NewResult, 2> adoptable;  // Empty unless the call adopts any.
  Bytes adoptable_bytes = 0;
  c10::SmallVector<NewResult, 2> others;
};

struct ResultTraits {
  bool adopts;
  bool are_from_gradients;
  bool are_born_evicted;
};

// Also makes the device count them, and marks them if they follow from gradients.
NewResults find_new_results(const Call& call, const Circumstances& circumstances,
                            std::span<const c10::IValue> results, ResultTraits traits);

// Moves the result's buffer into a checkpoint storage, and puts a tensor over that in its place.
c10::intrusive_ptr<CheckpointStorage> adopt(const NewResult& result, std::span<c10::IValue> results,
                                            checkpoint_tensor::StorageOwner& owner,
                                            bool resists_accumulation = false);

}  // namespace dtr::overloads
