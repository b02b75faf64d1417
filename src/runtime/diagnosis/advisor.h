// Note [A limit that will work]
// A refusal comes in the middle of a step, and "what is in use, plus the request" would only get it
// to the next operator. So we estimate the rest: the gradients and optimizer state to come, and
// the activations that will stay, from the share of the model's modules that has run. The parts
// that are not needed at one time are not added up. A limit that proves too low is raised by more.
#pragma once

#include <optional>
#include <string>

#include "runtime/scope/settings.h"
#include "runtime/scope/snapshot.h"
#include "runtime/scope/step_tracker.h"

namespace dtr::runtime {

class Advisor {
 public:
  struct Situation {
    const Settings& settings;
    Bytes request;       // 0 for thrashing.
    Bytes recomputable;  // Of live values, resident or not.
    StepTracker::Phase phase;
    bool is_of_update;  // Then the request is for state or temporaries, and for no result.
  };
  struct Needs {
    Bytes least = 0;       // No lower limit can work.
    Bytes likely = 0;      // This one should.
    Bytes of_model = 0;    // Weights, gradients and optimizer state, which no batch changes.
    Bytes splittable = 0;  // The largest result that exact=False would never make whole.
    bool thrashes = false;
    bool has_graph = false;
    bool is_guess = false;  // Too little of the model has run to know more.
  };
  struct Means {
    const Settings& settings;
    Bytes capacity;
    bool is_accelerator;
    bool has_recomputed;
  };
  struct Advice {
    std::optional<Bytes> limit;  // A round number that the device has room for.
    std::string text;
  };

  void begin_step() { largest_result_ = most_rows_ = largest_product_ = 0; }
  // For a product that could be split by the rows of its result, before it runs.
  void note_product(Bytes result_bytes) {
    largest_product_ = std::max(largest_product_, result_bytes);
  }
  // `rows` is 0 unless the result is that of a matrix product.
  void note_result(Bytes bytes, std::int64_t rows) {
    largest_result_ = std::max(largest_result_, bytes);
    most_rows_ = std::max(most_rows_, rows);
  }

  Needs estimate(const Snapshot& now, const Situation& situation) const;
  Advice advise(const Needs& needs, const Means& means);

 private:
  Bytes largest_result_ = 0;
  std::int64_t most_rows_ = 0;
  Bytes largest_product_ = 0;
  Bytes last_suggestion_ = 0;
};

}  // namespace dtr::runtime
