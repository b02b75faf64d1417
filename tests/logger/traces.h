#pragma once

#include <array>
#include <sstream>
#include <string>
#include <vector>

#include "logger/log_reader.h"

namespace dtr::testing {

inline logger::Log read_text(const std::string& text) {
  std::istringstream stream(text);
  return logger::read_log(stream, "test.log");
}

// All that the event's kind gives a meaning, such as "call add 1 2 -> 3:100".
inline std::string describe(const engine::Event& event, bool with_details = true) {
  using Kind = engine::Event::Kind;
  constexpr std::array kKinds = {"call",      "constant", "release",   "pin",      "keep",
                                 "hand_over", "evict",    "untracked", "backward", "step"};
  std::ostringstream out;
  const auto write = [&out](const char* label, const auto& items) {
    out << label;
    for (const auto& item : items) out << ' ' << item;
  };
  out << kKinds[static_cast<int>(event.kind)];
  if (event.kind == Kind::kCall) {
    const engine::CallInfo& call = event.call;
    out << ' ' << call.name;
    write("", event.inputs);
    out << " ->";
    for (const engine::Result& result : event.results) {
      out << ' ' << result.id << ':' << result.bytes;
      if (result.overwrites >= 0) out << '@' << result.overwrites;
    }
    if (!with_details) return out.str();
    write(" numbers", std::vector{call.cost, call.replay_scratch, call.untracked_results});
    if (const engine::RowInfo& rows = call.rows) {
      write(" rows",
            std::vector<engine::Bytes>{rows.scratch_bytes, rows.result_bytes, rows.whole_bytes,
                                       rows.narrow_bytes, rows.may_be_born_evicted ? 1 : 0});
    }
    if (const engine::SplitInfo& split = call.split) {
      const engine::RowInfo& rows = split.rows;
      write(" split", std::vector<engine::Bytes>{
                          split.wide_bytes, split.plain_bytes, split.row_bytes, split.most_rows,
                          split.weight_bytes, split.model_bytes, split.trained_bytes,
                          rows.result_bytes, rows.narrow_bytes, rows.whole_bytes, rows.whole_input,
                          rows.may_be_born_evicted ? 1 : 0, rows.waits ? 1 : 0});
    }
    write(" allocations", call.allocations);
    write(" constants", call.constant_positions);
    out << " signature " << call.signature;
  } else if (event.kind == Kind::kUntracked) {
    write("", event.peaks);
    out << " = " << event.bytes;
  } else if (event.kind != Kind::kBackward && event.kind != Kind::kStep) {
    out << ' ' << event.value;
    if (event.kind == Kind::kConstant) out << ':' << event.bytes;
  }
  return out.str();
}

inline std::vector<std::string> describe(const engine::Trace& trace, bool with_details = true) {
  std::vector<std::string> lines;
  lines.reserve(trace.size());
  for (const engine::Event& event : trace) lines.push_back(describe(event, with_details));
  return lines;
}

}  // namespace dtr::testing
