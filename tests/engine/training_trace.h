#pragma once

#include <vector>

#include "engine/trace.h"

namespace dtr::engine::testing {

class TraceBuilder {
 public:
  // A call with one result of `bytes`, or with none for 0.
  ValueId call(std::vector<ValueId> inputs, Bytes bytes, Nanos cost, int overwrites = -1) {
    Event& event = trace.emplace_back();
    event.call = {.name = "op", .signature = static_cast<std::uint64_t>(bytes), .cost = cost};
    event.inputs = std::move(inputs);
    if (bytes > 0) event.results.push_back({++last_id_, bytes, overwrites});
    return last_id_;
  }
  ValueId offloadable(Bytes bytes) {
    add(Event::Kind::kConstant, ++last_id_, bytes);
    trace.back().placement = Placement::kResident;
    return last_id_;
  }
  void add(Event::Kind kind, ValueId value = 0, Bytes bytes = 0) {
    trace.push_back({.kind = kind, .value = value, .bytes = bytes});
  }

  Trace trace;

 private:
  ValueId last_id_ = 0;
};

struct StepShape {
  int blocks = 12;
  Bytes width = 1000;
  Bytes untracked = 2000;
  Nanos unit = 1'000'000;  // The cost of the cheapest operator.
};

// Steps of a residual network as the runtime reports them: the backward pass has no results.
inline Trace training_trace(const std::vector<StepShape>& steps) {
  using Kind = Event::Kind;
  TraceBuilder builder;
  for (const auto& [blocks, width, untracked, unit] : steps) {
    builder.add(Kind::kStep);
    builder.add(Kind::kUntracked, 0, untracked);
    std::vector<ValueId> saved{builder.call({}, width, unit)};
    for (int block = 0; block < blocks; ++block) {
      const ValueId input = saved.back();
      saved.push_back(builder.call({input}, width, unit));
      const ValueId wide = builder.call({saved.back()}, 3 * width, (8 + block % 3) * unit);
      saved.push_back(builder.call({wide}, 2 * width, unit));
      saved.push_back(builder.call({wide}, width, unit));
      builder.add(Kind::kRelease, wide);
      const ValueId narrow = builder.call({saved.end()[-2], saved.back()}, width, 9 * unit);
      saved.push_back(builder.call({narrow, input}, width, unit, 0));
    }
    builder.add(Kind::kBackward);
    for (; !saved.empty(); saved.pop_back()) {
      builder.call({saved.back()}, 0, 10 * unit);
      builder.trace.back().call.allocations = {width};
      builder.add(Kind::kRelease, saved.back());
    }
  }
  return builder.trace;
}

}  // namespace dtr::engine::testing
