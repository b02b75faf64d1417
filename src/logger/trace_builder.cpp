#include "logger/trace_builder.h"

#include <algorithm>
#include <utility>

namespace dtr::logger {
namespace {

using engine::Bytes;
using engine::Event;
using engine::ValueId;

constexpr std::int64_t kMaxInt = std::numeric_limits<int>::max();

void check_index(std::string_view key, std::int64_t index, const Event& call) {
  if (index >= std::ssize(call.inputs)) {
    throw Fault(std::string(key) + " points to argument " + std::to_string(index) +
                " (counting from 0), but ARGS has only " + std::to_string(call.inputs.size()));
  }
}

// FNV-1a over words, so that it is the same on every platform.
void mix(std::uint64_t& hash, std::uint64_t word) { hash = (hash ^ word) * 0x100000001B3; }

}  // namespace

bool is_header(const Record& record) {
  return record.instruction() == Instruction::kAnnotate && record.has("VERSION") &&
         record.text("ANNOTATION") == "DTR_LOG";
}

void TraceBuilder::add(const Record& record) {
  if (open_) return continue_open(*open_, record);
  if (extends(record, "UNTRACKED")) read_untracked(record);
  switch (record.instruction()) {
    case Instruction::kAnnotate:
      return is_header(record) ? read_header(record) : annotate(record);
    case Instruction::kConstant:
      return open(record, read_constant(record), {&record.text("NAME"), 1});
    case Instruction::kCall:
      return open(record, read_call(record), record.texts("RESULT"));
    case Instruction::kMutate:
      return mutate(record);
    case Instruction::kCopy:
      return bind(record.text("DST"), value_of(record.text("SRC")));
    case Instruction::kCopyFrom:
      return drop_name(rebind(record.text("DST"), value_of(record.text("SRC"))));
    case Instruction::kRelease:
      return release(record);
    case Instruction::kAnchor:
      return emit(Event::Kind::kAnchor, value_of(record.text("NAME")));
    case Instruction::kMemory:
    case Instruction::kAlias:
      throw Fault("this " + record.text("INSTRUCTION") + " line belongs to no CALL or CONSTANT");
  }
}

Log TraceBuilder::finish() {
  if (log_.version == 0) {
    for (ValueId id = 1; id < storages_.size(); ++id) {
      if (storages_[id].names > 0) emit(Event::Kind::kAnchor, id);
    }
  }
  return std::move(log_);
}

void TraceBuilder::read_header(const Record& record) {
  if (log_.version > 0 || !log_.trace.empty()) {
    throw Fault("a DTR_LOG header in the middle of a log; keep each log in a file of its own");
  }
  const std::int64_t version = record.integer("VERSION", 1, kMaxInt);
  if (version > kFormatVersion) {
    throw Fault("the log has format version " + std::to_string(version) +
                ", and this program reads up to " + std::to_string(kFormatVersion) +
                "; upgrade torch-dtr");
  }
  log_.version = static_cast<int>(version);
  LogHeader& header = log_.header;
  if (record.has("DEVICE")) header.device = record.text("DEVICE");
  if (record.has("POLICY")) header.policy = record.text("POLICY");
  if (record.has("COST_PROFILE")) header.cost_profile = record.text("COST_PROFILE");
  if (record.has("LIMIT")) header.limit = record.integer("LIMIT", 0, engine::kNoLimit);
  if (record.has("BANDWIDTH")) {
    header.link.bytes_per_second = record.integer("BANDWIDTH", 1, kMaxBytes);
  }
  if (record.has("OFFLOAD_LIMIT")) {
    header.link.capacity = record.integer("OFFLOAD_LIMIT", 0, engine::kNoLimit);
  }
  header.exact = !record.has("INEXACT");
  if (record.has("HAS_END"))
    log_.partial = "it was cut off before its end, as when a process is killed";
  log_.explanation.device = header.device;
}

void TraceBuilder::read_end(const Record& record) {
  constexpr std::array<const char*, kEndings.size() + 1> kClauses{
      "", "the step failed with an exception", "a step failed, as it did not fit its budget",
      "it ended before the backward pass", "it ended early"};
  log_.partial = kClauses[std::ranges::find(kEndings, record.text("OUTCOME")) - kEndings.begin()];
}

void TraceBuilder::read_holding(const Record& record) {
  const auto text_of = [&](Key key) { return record.has(key) ? record.text(key) : ""; };
  Explanation& explanation = log_.explanation;
  const Bytes bytes = record.integer("MEMORY", 0, kMaxBytes - explanation.peak_bytes);
  explanation.peak_bytes += bytes;
  explanation.holdings.push_back(
      {text_of("KIND"), text_of("MODULE"), text_of("REASON"), text_of("REMEDY"), bytes});
}

void TraceBuilder::read_untracked(const Record& record) {
  Event event{.kind = Event::Kind::kUntracked, .bytes = record.integer("UNTRACKED", 0, kMaxBytes)};
  if (record.has("UNTRACKED_PEAKS")) event.peaks = record.integers("UNTRACKED_PEAKS", 0, kMaxBytes);
  log_.trace.push_back(std::move(event));
}

void TraceBuilder::annotate(const Record& record) {
  if (extends(record, "OUTCOME") && record.text("ANNOTATION") == "END") return read_end(record);
  if (extends(record, "KIND") && record.text("ANNOTATION") == "HOLDING")
    return read_holding(record);
  if (extends(record, "EVENT")) {
    const std::string& event = record.text("EVENT");
    if (event == "step") {
      emit(Event::Kind::kStep);
    } else if (event == "pin" || event == "evict") {
      emit(event == "pin" ? Event::Kind::kAnchor : Event::Kind::kEvict,
           value_of(record.text("NAME")));
    } else if (event != "untracked") {
      throw Fault("the EVENT of an ANNOTATE is step, pin, evict or untracked, not " +
                  excerpt(event));
    }
    return;
  }
  const std::string& text = record.text("ANNOTATION");
  if (text == "BACKWARD") {
    emit(Event::Kind::kBackward);
  } else if (text != "START") {
    log_.annotations.push_back(
        {log_.trace.size(), extends(record, "TEXT") ? record.text("TEXT") : text});
  }
}

Event TraceBuilder::read_constant(const Record& record) const {
  Event event{.kind = Event::Kind::kConstant};
  if (!extends(record, "OFFLOADABLE")) return event;
  const std::string& text = record.text("OFFLOADABLE");
  const auto* found = std::ranges::find(kPlacements, text);
  if (found == kPlacements.end()) {
    throw Fault("OFFLOADABLE is resident, stored or offloaded, not " + excerpt(text));
  }
  event.placement = static_cast<engine::Placement>(found - kPlacements.begin());
  return event;
}

engine::SplitInfo TraceBuilder::read_split(const Record& record, const Event& event) {
  // A block of the least rows must not overflow either.
  const auto numbers = record.integers("SPLIT", 0, kMaxBytes / 64);
  if (numbers.size() != kSplitNumbers) throw Fault("SPLIT needs twelve numbers");
  if (numbers[2] == 0) throw Fault("the bytes of a row in SPLIT must not be 0");
  const std::int64_t whole_input = numbers[10] - 1;
  if (whole_input >= std::min<std::int64_t>(std::ssize(event.inputs), INT16_MAX))
    throw Fault("SPLIT names an input that ARGS does not have");
  return {.wide_bytes = numbers[0],
          .plain_bytes = numbers[1],
          .row_bytes = numbers[2],
          .most_rows = numbers[3],
          .weight_bytes = numbers[4],
          .model_bytes = numbers[5],
          .trained_bytes = numbers[6],
          .rows = {.result_bytes = numbers[7],
                   .whole_bytes = numbers[9],
                   .narrow_bytes = numbers[8],
                   .whole_input = static_cast<std::int16_t>(whole_input),
                   .may_be_born_evicted = numbers[11] > 0,
                   .waits = numbers[11] == 2}};
}

Event TraceBuilder::read_call(const Record& record) {
  Event event;
  engine::CallInfo& call = event.call;
  const auto bytes_or_zero = [&](Key key) {
    return extends(record, key) ? record.integer(key, 0, kMaxBytes) : 0;
  };
  call.name = engine::intern(record.text("NAME"));
  call.cost = record.integer("TIME", 0, kMaxNanos);
  total_time_ += call.cost;
  if (total_time_ > kMaxNanos)
    throw Fault("the sum of the log's times passes the limit of 2^56 ns");
  const auto arguments = record.texts("ARGS");
  event.inputs.reserve(arguments.size());
  for (const std::string& name : arguments) event.inputs.push_back(value_of(name));
  if (record.has("CONSTANTS")) {
    const auto positions = record.integers("CONSTANTS", 0, kMaxInt);
    call.constant_positions.assign(positions.begin(), positions.end());
  }
  if (extends(record, "ROWS")) {
    const auto rows = record.integers("ROWS", 0, kMaxBytes);
    if (rows.size() != 4) throw Fault("ROWS needs four numbers");
    const Bytes narrow = bytes_or_zero("NARROW");
    if (rows[0] > 0)
      call.rows = {.scratch_bytes = rows[0],
                   .result_bytes = rows[1],
                   .whole_bytes = rows[2],
                   .narrow_bytes = narrow,
                   .may_be_born_evicted = rows[3] != 0};
  }
  if (extends(record, "SPLIT")) call.split = read_split(record, event);
  if (extends(record, "WRITES")) {
    for (const std::int64_t index : record.integers("WRITES", 0, kMaxInt)) {
      check_index("WRITES", index, event);
      event.written.push_back(event.inputs[index]);
    }
  }
  if (extends(record, "MODULE")) call.module = engine::intern(record.text("MODULE"));
  if (extends(record, "SIGNATURE")) call.signature = record.bits("SIGNATURE");
  if (extends(record, "ALLOCATIONS")) {
    call.allocations = record.integers("ALLOCATIONS", 0, kMaxBytes);
    if (!std::ranges::is_sorted(call.allocations))
      throw Fault("ALLOCATIONS must be in rising order");
  }
  call.replay_scratch = bytes_or_zero("REPLAY_SCRATCH");
  call.untracked_results = bytes_or_zero("UNTRACKED_RESULTS");
  return event;
}

void TraceBuilder::open(const Record& record, Event event, std::span<const std::string> names) {
  if (names.empty()) throw Fault("a CALL needs at least one RESULT");
  OpenRecord opened{
      .event = std::move(event),
      .names = {names.begin(), names.end()},
      .placeholder = extends(record, "PLACEHOLDER") && record.text("PLACEHOLDER") != "false"};
  if (extends(record, "OVERWRITES")) {
    opened.overwrites = record.integers("OVERWRITES", -1, kMaxInt);
    if (opened.overwrites.size() != names.size())
      throw Fault("OVERWRITES needs one entry for each RESULT");
    for (const std::int64_t index : opened.overwrites)
      check_index("OVERWRITES", index, opened.event);
  }
  // Binding now, to nothing yet, blames this line for a name that is taken.
  for (const std::string& name : names) bind(name, kNoValue);
  open_ = std::move(opened);
}

void TraceBuilder::continue_open(OpenRecord& opened, const Record& record) {
  const std::string& name = opened.names[opened.aliases.size()];
  const bool wants_size = opened.sizes.size() == opened.aliases.size();
  if (record.instruction() != (wants_size ? Instruction::kMemory : Instruction::kAlias) ||
      record.text("NAME") != name) {
    throw Fault(std::string("expected the ") + (wants_size ? "MEMORY" : "ALIAS") + " line of " +
                excerpt(name) + " here");
  }
  if (wants_size) {
    opened.sizes.push_back(record.integer("MEMORY", 0, kMaxBytes));
  } else {
    opened.aliases.push_back(record.integer("ALIAS", -1, kMaxInt));
    check_index("ALIAS", opened.aliases.back(), opened.event);
  }
  if (opened.event.kind == Event::Kind::kConstant) {
    close_constant(opened);
    open_.reset();
  } else if (opened.aliases.size() == opened.names.size()) {
    close_call(opened);
    open_.reset();
  }
}

void TraceBuilder::close_constant(OpenRecord& constant) {
  Event& event = constant.event;
  event.bytes = constant.sizes[0];
  if (constant.placeholder) {
    event.kind = Event::Kind::kUntracked;
    log_.header.untracked = event.bytes;
  } else {
    event.value = add_value(event.bytes);
    storages_[event.value].immortal = log_.version == 0;
    rebind(constant.names[0], event.value);
  }
  log_.trace.push_back(std::move(event));
}

void TraceBuilder::close_call(OpenRecord& call) {
  for (std::size_t i = 0; i < call.names.size(); ++i) {
    const std::int64_t overwrites = call.overwrites.empty() ? -1 : call.overwrites[i];
    if (call.placeholder) {
      call.event.call.untracked_results = call.sizes[i];
    } else if (overwrites < 0 && call.aliases[i] >= 0) {
      rebind(call.names[i], call.event.inputs[call.aliases[i]]);
    } else {
      rebind(call.names[i], add_result(call.event, call.sizes[i], overwrites));
    }
  }
  emit_call(std::move(call.event));
}

void TraceBuilder::mutate(const Record& record) {
  Event call = read_call(record);
  const auto indices = record.integers("MUTATE", 0, kMaxInt);
  const bool in_place = extends(record, "IN_PLACE");
  const auto sizes = in_place ? record.integers("IN_PLACE", 0, kMaxBytes) : std::vector<Bytes>();
  if (in_place && sizes.size() != indices.size())
    throw Fault("IN_PLACE needs one size for each entry of MUTATE");
  std::vector<ValueId> replaced;
  replaced.reserve(indices.size());
  for (std::size_t i = 0; i < indices.size(); ++i) {
    const std::int64_t index = indices[i];
    check_index("MUTATE", index, call);
    const ValueId result = in_place ? add_result(call, sizes[i], index)
                                    : add_result(call, storages_[call.inputs[index]].bytes, -1);
    replaced.push_back(rebind(record.texts("ARGS")[index], result));
  }
  emit_call(std::move(call));
  for (const ValueId value : replaced) drop_name(value);
}

void TraceBuilder::release(const Record& record) {
  const std::string& name = record.text("NAME");
  if (extends(record, "EVENT")) {
    const std::string& event = record.text("EVENT");
    if (event != "keep" && event != "hand_over") {
      throw Fault("the EVENT of a RELEASE is keep or hand_over, not " + excerpt(event));
    }
    const ValueId value = value_of(name);
    emit(event == "keep" ? Event::Kind::kKeep : Event::Kind::kHandOver, value);
    storages_[value].live = false;
  }
  const auto found = names_.find(name);
  if (found == names_.end()) return;
  drop_name(found->second);
  names_.erase(found);
}

ValueId TraceBuilder::add_value(Bytes bytes) {
  total_bytes_ += bytes;
  if (total_bytes_ > kMaxBytes)
    throw Fault("the sum of the log's sizes passes the limit of 2^60 bytes");
  storages_.push_back({.bytes = bytes});
  return storages_.size() - 1;
}

ValueId TraceBuilder::add_result(Event& call, Bytes bytes, std::int64_t overwrites) {
  if (overwrites >= 0 && !std::exchange(storages_[call.inputs[overwrites]].live, false)) {
    throw Fault("two results of " + excerpt(call.call.name) + " overwrite the same tensor");
  }
  call.results.push_back({add_value(bytes), bytes, static_cast<int>(overwrites)});
  return call.results.back().id;
}

ValueId TraceBuilder::value_of(const std::string& name) const {
  const auto found = names_.find(name);
  if (found == names_.end()) {
    throw Fault("the tensor " + excerpt(name) + " is used before it is made, or after its RELEASE");
  }
  if (!storages_[found->second].live) {
    throw Fault("the tensor " + excerpt(name) + " is used, but it is overwritten or untracked");
  }
  return found->second;
}

void TraceBuilder::bind(const std::string& name, ValueId value) {
  if (!names_.emplace(name, value).second) {
    throw Fault("the name " + excerpt(name) +
                " is already taken; it needs a RELEASE before it is given again");
  }
  ++storages_[value].names;
}

// Returns the value that the name had, for drop_name.
ValueId TraceBuilder::rebind(const std::string& name, ValueId value) {
  const auto found = names_.find(name);
  if (found == names_.end()) {
    throw Fault("the name " + excerpt(name) + " does not exist; COPY makes a new name");
  }
  ++storages_[value].names;
  return std::exchange(found->second, value);
}

void TraceBuilder::drop_name(ValueId value) {
  Storage& storage = storages_[value];
  if (--storage.names > 0 || !storage.live || storage.immortal) return;
  storage.live = false;
  emit(Event::Kind::kRelease, value);
}

void TraceBuilder::emit(Event::Kind kind, ValueId value) {
  log_.trace.push_back({.kind = kind, .value = value});
}

void TraceBuilder::emit_call(Event call) {
  if (log_.version == 0) {
    // The paper's logs hold no shapes, so sizes stand in for them.
    std::uint64_t& hash = call.call.signature = 0xCBF29CE484222325;
    for (const unsigned char letter : call.call.name) mix(hash, letter);
    for (const ValueId input : call.inputs) mix(hash, storages_[input].bytes);
    for (const engine::Result& result : call.results) mix(hash, result.bytes);
  }
  log_.trace.push_back(std::move(call));
}

}  // namespace dtr::logger
