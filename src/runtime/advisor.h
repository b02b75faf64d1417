// Note [A limit that will work]
// A refusal comes in the middle of a step, and "what is in use, plus the request" would only get it
// to the next operator. So we estimate the rest: the gradients and optimizer state to come, and
// the activations that will stay, from the share of the model's modules that has run. Too much does
// little harm, so each part is generous, and a limit that proves too low is doubled.
#pragma once

#include "runtime/census.h"

namespace dtr::runtime {

class Advisor {
 public:
  struct Refusal {
    Bytes limit;
    Bytes request;
    Bytes recomputable;  // Of live values, resident or not.
    bool is_in_forward;
  };

  void begin_step() { largest_result_ = most_rows_ = 0; }
  // `rows` is 0 unless the result is that of a matrix product.
  void note_result(Bytes bytes, std::int64_t rows) {
    largest_result_ = std::max(largest_result_, bytes);
    most_rows_ = std::max(most_rows_, rows);
  }

  // A round number.
  Bytes suggest_limit(const Snapshot& now, const Refusal& refusal);

 private:
  Bytes largest_result_ = 0;
  std::int64_t most_rows_ = 0;
  Bytes last_suggestion_ = 0;
};

// As a limit is written, such as "58MiB". REQUIRES: the bytes are a suggestion.
std::string spell_suggestion(Bytes bytes);

}  // namespace dtr::runtime
