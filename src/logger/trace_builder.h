#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "logger/log.h"
#include "logger/record.h"

namespace dtr::logger {

bool is_header(const Record& record);

// Turns records, which speak of names, into events, which speak of values. A value lives while a
// name refers to it, directly or as a view.
class TraceBuilder {
 public:
  // Throws Fault, after which the builder is of no further use.
  void add(const Record& record);
  // Whether the last CALL or CONSTANT still lacks a MEMORY or ALIAS line.
  bool awaits_results() const { return open_.has_value(); }
  Log finish();

 private:
  using Event = engine::Event;
  using ValueId = engine::ValueId;

  // What the names of untracked memory refer to.
  static constexpr ValueId kNoValue = 0;

  struct Storage {
    engine::Bytes bytes = 0;
    std::int64_t names = 0;
    bool live = true;
    bool immortal = false;
  };

  // A CALL or CONSTANT whose MEMORY and ALIAS lines are being read.
  struct OpenRecord {
    Event event;
    std::vector<std::string> names;
    std::vector<std::int64_t> overwrites;
    bool placeholder = false;
    std::vector<engine::Bytes> sizes;
    std::vector<std::int64_t> aliases;
  };

  // The keys of version 1 mean nothing in the paper's format.
  bool extends(const Record& record, Key key) const { return log_.version > 0 && record.has(key); }

  void read_header(const Record& record);
  void read_end(const Record& record);
  void read_holding(const Record& record);
  void read_untracked(const Record& record);
  void annotate(const Record& record);
  Event read_constant(const Record& record) const;
  static engine::SplitInfo read_split(const Record& record, const Event& event);
  Event read_call(const Record& record);
  void open(const Record& record, Event event, std::span<const std::string> names);
  void continue_open(OpenRecord& opened, const Record& record);
  void close_constant(OpenRecord& constant);
  void close_call(OpenRecord& call);
  void mutate(const Record& record);
  void release(const Record& record);

  ValueId add_value(engine::Bytes bytes);
  ValueId add_result(Event& call, engine::Bytes bytes, std::int64_t overwrites);
  ValueId value_of(const std::string& name) const;
  void bind(const std::string& name, ValueId value);
  ValueId rebind(const std::string& name, ValueId value);
  void drop_name(ValueId value);
  void emit(Event::Kind kind, ValueId value = 0);
  void emit_call(Event call);

  Log log_;
  std::unordered_map<std::string, ValueId> names_;
  std::vector<Storage> storages_ = {{.live = false}};  // By id.
  std::optional<OpenRecord> open_;
  engine::Bytes total_bytes_ = 0;
  engine::Nanos total_time_ = 0;
};

}  // namespace dtr::logger
