#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "logger/format.h"

namespace dtr::logger {

enum class Instruction : std::uint8_t {
  kRelease,
  kMemory,
  kCopy,
  kAlias,
  kCall,
  kConstant,
  kMutate,
  kCopyFrom,
  kAnnotate,
  kAnchor,
};

// The common ones come first, as a line's keys are searched in this order.
inline constexpr auto kKeys = std::to_array<std::string_view>(
    {// The paper's.
     "INSTRUCTION", "NAME", "MEMORY", "DST", "SRC", "ALIAS", "ARGS", "RESULT", "TIME", "MUTATE",
     "ANNOTATION", "CONSTANTS",
     // Version 1.
     "SIGNATURE", "ALLOCATIONS", "UNTRACKED", "UNTRACKED_PEAKS", "PLACEHOLDER", "UNTRACKED_RESULTS",
     "REPLAY_SCRATCH", "IN_PLACE", "OVERWRITES", "EVENT", "TEXT", "VERSION", "DEVICE", "POLICY",
     "LIMIT", "COST_PROFILE", "HAS_END", "OUTCOME", "MODULE", "KIND", "REASON", "REMEDY",
     "OFFLOADABLE", "WRITES", "BANDWIDTH", "OFFLOAD_LIMIT", "ROWS", "NARROW", "SPLIT", "INEXACT"});

// Made from a key's name. One that is not in kKeys does not compile.
struct Key {
  consteval Key(const char* name) {  // NOLINT(google-explicit-constructor)
    while (kKeys.at(index) != name) ++index;
  }

  std::size_t index = 0;
};

// The line is the beginning of a JSON object.
class CutOff : public Fault {
 public:
  CutOff() : Fault("the line ends inside its JSON object; a log has one whole object a line") {}
};

// One line of a log. Reusing a Record reuses its memory. Every method may throw Fault.
class Record {
 public:
  void parse(std::string_view line);

  Instruction instruction() const { return instruction_; }
  bool has(Key key) const { return field(key).shape != Shape::kAbsent; }
  // Numbers and booleans read as their text.
  const std::string& text(Key key) const;
  std::span<const std::string> texts(Key key) const;
  std::int64_t integer(Key key, std::int64_t min, std::int64_t max) const;
  std::vector<std::int64_t> integers(Key key, std::int64_t min, std::int64_t max) const;
  std::uint64_t bits(Key key) const;

 private:
  class Parser;
  enum class Shape : std::uint8_t { kAbsent, kScalar, kList, kOther };
  struct Field {
    Shape shape = Shape::kAbsent;
    bool repeated = false;
    std::size_t size = 0;  // How many of `items` belong to this line.
    std::vector<std::string> items;
  };

  const Field& field(Key key) const { return fields_[key.index]; }
  std::span<const std::string> items(Key key, Shape shape) const;

  Instruction instruction_ = Instruction::kAnnotate;
  std::array<Field, kKeys.size()> fields_;
};

}  // namespace dtr::logger
