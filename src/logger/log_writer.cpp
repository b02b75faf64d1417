#include "logger/log_writer.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <concepts>
#include <functional>
#include <unordered_map>
#include <utility>

#include "logger/format.h"

namespace dtr::logger {
namespace {

using engine::Bytes;
using engine::Event;
using engine::Result;
using engine::ValueId;

// A tensor's name in the log, such as "x12".
struct Name {
  char prefix = 'x';
  std::uint64_t number = 0;
};

// Appends records to a string. A JSON tree for each would cost more than a small operator does.
class RecordBuffer {
 public:
  RecordBuffer& begin(std::string_view instruction) {
    text_.append(R"({"INSTRUCTION":")").append(instruction).push_back('"');
    return *this;
  }
  void end() { text_.append("}\n"); }

  template <typename Value>
  RecordBuffer& add(std::string_view key, const Value& value) {
    put_key(key);
    put(value);
    return *this;
  }

  // The paper's format has its single numbers in strings, and those in lists bare.
  RecordBuffer& add_number(std::string_view key, std::integral auto value) {
    put_key(key);
    text_.push_back('"');
    put(value);
    text_.push_back('"');
    return *this;
  }

  template <typename Range, typename Projection = std::identity>
  RecordBuffer& add_list(std::string_view key, const Range& items, Projection project = {}) {
    put_key(key);
    text_.push_back('[');
    for (const auto& item : items) {
      if (text_.back() != '[') text_.push_back(',');
      put(std::invoke(project, item));
    }
    text_.push_back(']');
    return *this;
  }

  std::string& text() { return text_; }

 private:
  void put_key(std::string_view key) { text_.append(",\"").append(key).append("\":"); }

  void put(std::integral auto value) {
    std::array<char, 24> digits;
    const char* const end = std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr;
    text_.append(std::string_view(digits.data(), end));
  }
  void put(std::true_type /*value*/) { text_.append("true"); }
  void put(Name name) {
    text_.push_back('"');
    text_.push_back(name.prefix);
    put(name.number);
    text_.push_back('"');
  }
  void put(std::string_view value) {
    // Even if every byte is escaped, the line stays within the reader's limit.
    value = value.substr(0, kMaxLineBytes / 16);
    const auto plain = [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
    if (std::ranges::all_of(value, plain)) {
      text_.append("\"").append(value).push_back('"');
    } else {
      text_.append(to_json_string(value));
    }
  }

  std::string text_;
};

class FileWriter final : public LogWriter {
 public:
  FileWriter(std::shared_ptr<LogFile> file, const LogHeader& header) : file_(std::move(file)) {
    write_header(header);
  }
  FileWriter(const FileWriter&) = delete;
  FileWriter& operator=(const FileWriter&) = delete;

  ~FileWriter() override {
    try {
      end(Ending::kComplete, {});
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): Nobody is left to tell.
    }
  }

  void on_event(const Event& event) override {
    if (has_ended_) return;
    switch (event.kind) {
      case Event::Kind::kCall:
        write_call(event);
        break;
      case Event::Kind::kConstant:
        begin("CONSTANT").add("NAME", name_of(event.value));
        if (event.placement != engine::Placement::kFixed) {
          out_.add("OFFLOADABLE", kPlacements[static_cast<std::size_t>(event.placement)]);
        }
        out_.end();
        write_memory(name_of(event.value), event.bytes);
        break;
      case Event::Kind::kRelease:
        begin_release(event.value).end();
        break;
      case Event::Kind::kKeep:
        begin_release(event.value).add("EVENT", "keep").end();
        break;
      case Event::Kind::kHandOver:
        begin_release(event.value).add("EVENT", "hand_over").end();
        break;
      case Event::Kind::kAnchor:
        begin_annotation("PIN").add("EVENT", "pin").add("NAME", name_of(event.value)).end();
        break;
      case Event::Kind::kEvict:
        begin_annotation("EVICT").add("EVENT", "evict").add("NAME", name_of(event.value)).end();
        break;
      case Event::Kind::kUntracked:
        write_pending_level();
        level_pending_ = true;
        level_ = event.bytes;
        peaks_ = event.peaks;
        break;
      case Event::Kind::kBackward:
        has_backward_ = true;
        begin_annotation("BACKWARD").end();
        break;
      case Event::Kind::kStep:
        begin_annotation("STEP").add("EVENT", "step").end();
        break;
    }
    drain_if_full();
  }

  void annotate(std::string_view text) override {
    if (text == "START" || text == "BACKWARD") {
      begin_annotation("NOTE").add("TEXT", text).end();
    } else {
      begin_annotation(text).end();
    }
    drain_if_full();
  }

  void end(Ending ending, const Explanation& explanation) override {
    if (std::exchange(has_ended_, true)) return;
    write_pending_level();
    for (const Explanation::Holding& holding : explanation.holdings) {
      begin_annotation("HOLDING").add("KIND", holding.kind).add_number("MEMORY", holding.bytes);
      if (!holding.module.empty()) out_.add("MODULE", holding.module);
      if (!holding.reason.empty()) out_.add("REASON", holding.reason).add("REMEDY", holding.remedy);
      out_.end();
    }
    if (ending == Ending::kNoBackward && has_backward_) ending = Ending::kComplete;
    begin_annotation("END").add("OUTCOME", kEndings[static_cast<std::size_t>(ending)]).end();
    drain();
  }

  bool has_ended() const override { return has_ended_; }

  std::shared_ptr<LogFile> drain_to_file() override {
    write_pending_level();
    drain();
    return file_;
  }

 private:
  void write_header(const LogHeader& header) {
    begin_annotation("START").end();
    begin_annotation("DTR_LOG").add_number("VERSION", kFormatVersion);
    out_.add("DEVICE", header.device).add("POLICY", header.policy);
    if (header.limit != engine::kNoLimit) out_.add_number("LIMIT", header.limit);
    if (!header.cost_profile.empty()) out_.add("COST_PROFILE", header.cost_profile);
    if (header.link.is_open()) {
      out_.add_number("BANDWIDTH", header.link.bytes_per_second);
      out_.add_number("OFFLOAD_LIMIT", header.link.capacity);
    }
    if (!header.exact) out_.add("INEXACT", std::true_type());
    out_.add("HAS_END", std::true_type()).end();
    const Name name = next_placeholder();
    begin("CONSTANT").add("NAME", name).add("PLACEHOLDER", std::true_type()).end();
    write_memory(name, header.untracked);
    // So that the file is a valid log even if the process is killed early.
    drain();
  }

  void write_call(const Event& event) {
    const auto overwrites = [](const Result& result) { return result.overwrites >= 0; };
    if (event.results.empty()) {
      write_untracked_call(event);
    } else if (std::ranges::all_of(event.results, overwrites)) {
      write_mutation(event);
    } else {
      begin_call("CALL", event).add_list("RESULT", event.results, [](const Result& result) {
        return Name{.number = result.id};
      });
      if (std::ranges::any_of(event.results, overwrites)) {
        out_.add_list("OVERWRITES", event.results, &Result::overwrites);
      }
      out_.end();
      for (const Result& result : event.results)
        write_result({.number = result.id}, result.bytes, result.overwrites);
      for (const Result& result : event.results) {
        if (overwrites(result)) begin_release(event.inputs[result.overwrites]).end();
      }
    }
  }

  void write_untracked_call(const Event& event) {
    const Name name = next_placeholder();
    begin_call("CALL", event)
        .add_list("RESULT", std::array{name})
        .add("PLACEHOLDER", std::true_type())
        .end();
    write_result(name, event.call.untracked_results, -1);
    begin("RELEASE").add("NAME", name).end();
  }

  void write_mutation(const Event& event) {
    begin_call("MUTATE", event)
        .add_list("MUTATE", event.results, &Result::overwrites)
        .add_list("IN_PLACE", event.results, &Result::bytes)
        .end();
    for (const Result& result : event.results) {
      const ValueId old = event.inputs[result.overwrites];
      inherited_names_.emplace(result.id, name_of(old));
      inherited_names_.erase(old);
    }
  }

  void write_memory(Name name, Bytes bytes) {
    begin("MEMORY").add("NAME", name).add_number("MEMORY", bytes).end();
  }

  void write_result(Name name, Bytes bytes, int alias) {
    write_memory(name, bytes);
    begin("ALIAS").add("NAME", name).add_number("ALIAS", alias).end();
  }

  void write_pending_level() {
    if (level_pending_) begin_annotation("UNTRACKED").add("EVENT", "untracked").end();
  }

  // A level of untracked memory rides on the record that follows it.
  RecordBuffer& begin(std::string_view instruction) {
    out_.begin(instruction);
    if (level_pending_) {
      level_pending_ = false;
      out_.add_number("UNTRACKED", level_);
      if (!peaks_.empty()) out_.add_list("UNTRACKED_PEAKS", peaks_);
    }
    return out_;
  }

  RecordBuffer& begin_annotation(std::string_view text) {
    return begin("ANNOTATE").add("ANNOTATION", text);
  }

  RecordBuffer& begin_release(ValueId value) {
    begin("RELEASE").add("NAME", name_of(value));
    inherited_names_.erase(value);
    return out_;
  }

  RecordBuffer& begin_call(std::string_view instruction, const Event& event) {
    const engine::CallInfo& call = event.call;
    begin(instruction)
        .add("NAME", call.name)
        .add_list("ARGS", event.inputs, [this](ValueId input) { return name_of(input); })
        .add_list("CONSTANTS", call.constant_positions)
        .add_number("TIME", call.cost)
        .add_number("SIGNATURE", call.signature);
    if (const engine::RowInfo& rows = call.rows; rows && !rows.is_split()) {
      out_.add_list("ROWS",
                    std::array<Bytes, 4>{rows.scratch_bytes, rows.result_bytes, rows.whole_bytes,
                                         rows.may_be_born_evicted ? 1 : 0});
      if (rows.narrow_bytes > 0) out_.add_number("NARROW", rows.narrow_bytes);
    }
    if (const engine::SplitInfo& split = call.split) {
      const engine::RowInfo& rows = split.rows;
      out_.add_list(
          "SPLIT", std::array<Bytes, kSplitNumbers>{
                       split.wide_bytes, split.plain_bytes, split.row_bytes, split.most_rows,
                       split.weight_bytes, split.model_bytes, split.trained_bytes,
                       rows.result_bytes, rows.narrow_bytes, rows.whole_bytes, rows.whole_input + 1,
                       rows.waits                 ? 2
                       : rows.may_be_born_evicted ? 1
                                                  : 0});
    }
    if (!event.written.empty()) {
      out_.add_list("WRITES", event.written, [&](ValueId written) {
        return std::ranges::find(event.inputs, written) - event.inputs.begin();
      });
    }
    if (!call.module.empty()) out_.add("MODULE", call.module);
    if (!call.allocations.empty()) out_.add_list("ALLOCATIONS", call.allocations);
    if (call.replay_scratch != 0) out_.add_number("REPLAY_SCRATCH", call.replay_scratch);
    if (call.untracked_results != 0 && !event.results.empty()) {
      out_.add_number("UNTRACKED_RESULTS", call.untracked_results);
    }
    return out_;
  }

  Name name_of(ValueId value) const {
    const auto found = inherited_names_.find(value);
    return found == inherited_names_.end() ? Name{.number = value} : found->second;
  }

  Name next_placeholder() { return {.prefix = 'u', .number = placeholders_++}; }

  void drain_if_full() {
    constexpr std::size_t kBufferBytes = 1 << 16;
    if (out_.text().size() >= kBufferBytes) drain();
  }

  void drain() {
    file_->add(out_.text());
    out_.text().clear();
  }

  std::shared_ptr<LogFile> file_;
  bool has_ended_ = false;
  bool has_backward_ = false;
  RecordBuffer out_;
  // A MUTATE passes its argument's name to the result. Every other value is named by its id.
  std::unordered_map<ValueId, Name> inherited_names_;
  std::uint64_t placeholders_ = 0;
  bool level_pending_ = false;
  Bytes level_ = 0;
  std::vector<Bytes> peaks_;
};

}  // namespace

std::unique_ptr<LogWriter> begin_log(std::shared_ptr<LogFile> file, const LogHeader& header) {
  return std::make_unique<FileWriter>(std::move(file), header);
}

}  // namespace dtr::logger
