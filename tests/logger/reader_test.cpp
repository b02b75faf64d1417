#include <catch2/catch.hpp>
#include <regex>

#include "files.h"
#include "logger/format.h"
#include "traces.h"

namespace dtr::testing {
namespace {

using Catch::Contains;
using Catch::StartsWith;
using Lines = std::vector<std::string>;

// Single quotes stand for double ones, and "'I'" for the key INSTRUCTION.
std::string records(const Lines& lines) {
  std::string text;
  for (const std::string& line : lines) text.append(line).append("\n");
  return replace_all(replace_all(text, "'I'", "'INSTRUCTION'"), "'", "\"");
}

constexpr const char* kStart = "{'I':'ANNOTATE','ANNOTATION':'START'}";
constexpr const char* kHeader = "{'I':'ANNOTATE','ANNOTATION':'DTR_LOG','VERSION':1}";
constexpr const char* kConstant = "{'I':'CONSTANT','NAME':'w'}";
constexpr const char* kMemory = "{'I':'MEMORY','NAME':'w','MEMORY':8}";
constexpr const char* kRelease = "{'I':'RELEASE','NAME':'w'}";

// The last of `lines` is at fault.
void check_fault(Lines lines, const std::string& cause) {
  const std::string place = "test.log:" + std::to_string(lines.size()) + ": ";
  lines.emplace_back(kRelease);
  CHECK_THROWS_WITH(read_text(records(lines)), StartsWith(place) && Contains(cause));
}

void check_fault_after_constant(const Lines& lines, const std::string& cause) {
  Lines all = {kHeader, kConstant, kMemory};
  all.insert(all.end(), lines.begin(), lines.end());
  check_fault(all, cause);
}

TEST_CASE("The paper's names, views and mutations become values") {
  const logger::Log log = logger::read_log(fixture("paper.log"));
  CHECK(log.version == 0);
  CHECK(log.warnings.empty());
  CHECK(describe(log.trace, false) ==
        Lines{"constant 1:100", "call embed 1 -> 2:1000", "call view 2 ->",
              "call linear 2 1 -> 3:1000", "call relu_ 3 -> 4:1000", "release 3",
              "call pool 4 -> 5:800 6:200", "backward", "call pool_backward 5 6 -> 7:1000",
              "release 5", "release 6", "call relu_backward 7 4 -> 8:1000", "release 4",
              "release 7", "call linear_backward 8 2 -> 9:100", "release 8", "release 2", "pin 9"});
}

TEST_CASE("Version 1 reads as specified") {
  const logger::Log log = logger::read_log(fixture("version1.log"));
  CHECK(log.version == 1);
  CHECK(log.header.device == "meta");
  CHECK(log.header.policy == "online");
  CHECK(log.header.limit == 9000);
  CHECK(log.header.cost_profile == "example");
  CHECK(log.header.untracked == 500);
  REQUIRE(describe(log.trace, false) ==
          Lines{"untracked = 500", "constant 1:300", "step", "call conv 1 -> 2:1000", "release 1",
                "call relu_ 2 -> 3:1000@0", "call norm_ 3 -> 4:200 5:1000@0", "untracked = 508",
                "pin 4", "evict 5", "backward", "call norm_backward 5 4 ->", "untracked 950 = 908",
                "keep 4", "hand_over 5", "untracked = 1100"});
  CHECK_THAT(describe(log.trace[3]),
             Catch::EndsWith("numbers 4000 0 0 allocations 1000 1600 constants 1 2 signature 11"));
  CHECK_THAT(describe(log.trace[6]), Contains("numbers 1500 16 8"));
  CHECK(log.trace[11].call.untracked_results == 400);
  REQUIRE(log.annotations.size() == 1);
  CHECK(log.annotations[0].text == "forward done");
  CHECK(log.annotations[0].position == 8);
}

TEST_CASE("The end of a log gives its explanation, and says whether it is partial") {
  const std::string text = read_file(fixture("version1_with_end.log"));
  const logger::Log log = read_text(text);
  CHECK(log.trace.back().call.module == "fc (Linear)");
  CHECK(log.explanation.peak_bytes == 1500);
  REQUIRE(log.explanation.holdings.size() == 2);
  CHECK(log.explanation.holdings[0].remedy == "del outputs");
  CHECK(log.annotations.empty());
  CHECK_THAT(log.partial, Contains("did not fit"));
  CHECK(read_text(replace_all(text, "refused", "complete")).warnings.empty());
  CHECK_THAT(read_text(text.substr(0, text.rfind('{'))).partial, Contains("cut off"));
}

TEST_CASE("The prototype's PIN and CONSTANTS are read, and keys of version 1 need its header") {
  const std::string mutate =
      "{'I':'MUTATE','NAME':'f','ARGS':['w'],'MUTATE':[0],'CONSTANTS':[1],'TIME':1,"
      "'IN_PLACE':[8],'UNTRACKED':'?'}";
  const logger::Log log = read_text(
      records({kConstant, kMemory, mutate, "{'I':'PIN','NAME':'w'}", kRelease, kRelease}));
  REQUIRE(describe(log.trace, false) ==
          Lines{"constant 1:8", "call f 1 -> 2:8", "pin 2", "release 2"});
  CHECK(log.trace[1].call.constant_positions == std::vector{1});
}

TEST_CASE("Harmless variants read as the clean file does") {
  const std::string clean = read_file(fixture(GENERATE("paper.log", "version1.log")));
  const std::regex quoted_number(R"re("(-?\d+)")re");
  const Lines variants = {
      replace_all(clean, "\n", "\r\n"),
      std::string("\xEF\xBB\xBF").append(clean),
      replace_all(clean, "\n", " \n\n \t\r\n  "),
      clean.substr(0, clean.size() - 1),
      clean.substr(clean.find('\n') + 1),
      std::regex_replace(clean, quoted_number, "$1"),
      std::regex_replace(clean, std::regex(R"re("(-?\d{1,9})")re"), "$1.0"),
      std::regex_replace(clean, std::regex(R"re(([\[,])(-?\d+)(?=[\],]))re"), "$1\"$2\""),
      replace_all(clean, "{", R"({"extra":{"NAME":[1,{"TIME":null}]},"more":[[2]],)"),
      replace_all(clean, "}", R"(,"extra":["x",{"ARGS":7}]})"),
  };
  for (const std::string& variant : variants) {
    CAPTURE(variant);
    REQUIRE(variant != clean);
    const logger::Log log = read_text(variant);
    CHECK(describe(log.trace) == describe(read_text(clean).trace));
    CHECK(log.warnings.empty());
  }
}

TEST_CASE("A log cut off at any byte gives the rest, and a warning if a line is lost") {
  const std::string text = read_file(fixture("version1.log"));
  const Lines whole = describe(read_text(text).trace);
  std::size_t events = 0;
  for (std::size_t size = text.find('\n'); size < text.size(); ++size) {
    CAPTURE(size);
    const logger::Log log = read_text(text.substr(0, size));
    const Lines part = describe(log.trace);
    REQUIRE(part.size() >= events);
    REQUIRE(std::equal(part.begin(), part.end(), whole.begin()));
    events = part.size();
    if (text[size] != '\n' && text[size - 1] != '\n') {
      REQUIRE_FALSE(log.warnings.empty());
      const auto line = std::ranges::count(text.substr(0, size), '\n') + 1;
      REQUIRE_THAT(log.warnings[0],
                   StartsWith("test.log:" + std::to_string(line) + ": the last line is cut off"));
    }
  }
  CHECK(events == whole.size());
  CHECK_THAT(read_text(records({kStart, kConstant})).warnings.at(0),
             StartsWith("test.log:2: the log is cut off"));
}

TEST_CASE("What precedes START does not count") {
  const logger::Log log = read_text(records({kConstant, kMemory, "{'I':'PIN','NAME':'older'}",
                                             kStart, kConstant, kMemory, kStart, kRelease}));
  CHECK(describe(log.trace) == Lines{"constant 1:8"});
  CHECK_THAT(log.warnings.at(0), StartsWith("test.log:4: ") && Contains("before it: 3"));
  check_fault({kConstant, kMemory, "{'I':'PIN','NAME':'older'}"}, "\"older\"");
}

TEST_CASE("A malformed line is named, with the cause") {
  const auto [line, cause] = GENERATE(table<std::string, std::string>({
      {"hello", "one JSON object a line"},
      {"[1]", "one JSON object a line"},
      {"{'I':'RELEASE',", "ends inside"},
      {"{'I':'RELEASE','NAME':'w'} x", "invalid JSON at byte 38"},
      {"{'I':'RELEASE','NAME':'\xFF'}", "invalid UTF-8"},
      {std::string("{}\0", 3), "NUL"},
      {"\xFF\xFE{", "UTF-16"},
      {"\x1F\x8B", "compressed"},
      {"{}", "INSTRUCTION is missing"},
      {"{'I':'\\u001b[2J'}", R"(unknown INSTRUCTION "\u001b[2J")"},
      {"{'I':'RELEASE','NAME':null}", "NAME is missing"},
      {"{'I':'RELEASE','NAME':['w']}", "NAME must be a string"},
      {"{'I':'RELEASE','NAME':'v','NAME':'w'}", "NAME appears twice"},
      {"{'I':'MUTATE','NAME':'f','TIME':1,'ARGS':[['w']]}", "ARGS must be a list"},
      {"{'I':'MUTATE','NAME':'f','TIME':1,'ARGS':['w'],'MUTATE':[1]}", "ARGS has only 1"},
      {"{'I':'MUTATE','NAME':'f','TIME':1,'ARGS':['w'],'MUTATE':[0],'IN_PLACE':[]}",
       "one size for each"},
      {"{'I':'MUTATE','NAME':'f','TIME':1,'ARGS':['w','w'],'MUTATE':[0,1],'IN_PLACE':[8,8]}",
       "overwrite the same"},
      {"{'I':'CALL','NAME':'f','TIME':1,'ARGS':[],'RESULT':[]}", "at least one RESULT"},
      {"{'I':'CALL','NAME':'f','TIME':1,'ARGS':[],'RESULT':['w']}", "already taken"},
      {"{'I':'CALL','NAME':'f','TIME':1,'ARGS':['v'],'RESULT':['v']}", "before it is made"},
      {"{'I':'CALL','NAME':'f','TIME':1,'ARGS':[],'RESULT':['v'],'OVERWRITES':[0]}",
       "ARGS has only 0"},
      {"{'I':'CALL','NAME':'f','TIME':1,'ARGS':[],'RESULT':['v'],'ALLOCATIONS':[2,1]}",
       "rising order"},
      {"{'I':'COPY','DST':'w','SRC':'w'}", "already taken"},
      {"{'I':'COPY_FROM','DST':'v','SRC':'w'}", "does not exist"},
      {"{'I':'RELEASE','NAME':'w','EVENT':'burn'}", "keep or hand_over"},
      {"{'I':'ANNOTATE','ANNOTATION':'','EVENT':'burn'}", "step, pin, evict or untracked"},
      {kMemory, "belongs to no CALL"},
      {kHeader, "in the middle"},
  }));
  check_fault_after_constant({line}, cause);
}

TEST_CASE("Records that contradict earlier ones are named") {
  const std::string call = "{'I':'CALL','NAME':'f','TIME':1,'ARGS':['w'],'RESULT':['v']}";
  const std::string memory = "{'I':'MEMORY','NAME':'v','MEMORY':8}";
  check_fault_after_constant({kRelease, call}, "after its RELEASE");
  check_fault_after_constant({call, kMemory}, "expected the MEMORY line of \"v\"");
  check_fault_after_constant({call, memory, memory}, "expected the ALIAS line of \"v\"");
  check_fault_after_constant({call, memory, "{'I':'ALIAS','NAME':'v','ALIAS':1}"},
                             "ARGS has only 1");
  check_fault_after_constant(
      {"{'I':'COPY','DST':'u','SRC':'w'}", "{'I':'RELEASE','NAME':'u','EVENT':'keep'}", call},
      "untracked");
  check_fault({replace_all(kHeader, "1", "2")}, "upgrade torch-dtr");
}

TEST_CASE("Numbers are whole, in range, and cannot overflow their sums") {
  for (const char* bad :
       {"-1", "1.5", "''", "'12 MB'", "'1,000'", "true", "1e30", "99999999999999999999"}) {
    check_fault({kConstant, replace_all(kMemory, "8", bad)}, "MEMORY must be a whole number");
  }
  const std::string mutate = "{'I':'MUTATE','NAME':'f','ARGS':['w'],'MUTATE':[0],'TIME':7}";
  check_fault({kConstant, replace_all(kMemory, "8", std::to_string(logger::kMaxBytes)), mutate},
              "sum of the log's sizes");
  check_fault_after_constant({replace_all(mutate, "7", std::to_string(logger::kMaxNanos)), mutate},
                             "sum of the log's times");
}

TEST_CASE("The limits on nesting and line length are exact") {
  const auto nested = [](std::size_t depth) {
    return "{'I':'RELEASE','NAME':'w','x':" + std::string(depth - 1, '[') +
           std::string(depth - 1, ']') + "}";
  };
  CHECK_NOTHROW(read_text(records({nested(logger::kMaxNesting)})));
  check_fault({kStart, nested(logger::kMaxNesting + 1)}, "limit of 32");

  std::string line = records({kStart});
  line.pop_back();
  line.resize(logger::kMaxLineBytes, ' ');
  CHECK_NOTHROW(read_text(line + "\n"));
  CHECK_THROWS_WITH(read_text(line + " \n"),
                    StartsWith("test.log:1: ") && Contains("limit of 16 MiB"));
}

TEST_CASE("What is no log is refused") {
  const ScratchFolder folder;
  CHECK_THROWS_WITH(read_text("\n\n"), "test.log: the file holds no complete record");
  CHECK_THROWS_WITH(read_text("{\"INSTR"), StartsWith("test.log:1: "));
  CHECK_THROWS_WITH(read_text(records({kStart}) + "{oops"), StartsWith("test.log:2: invalid JSON"));
  CHECK_THROWS_WITH(logger::read_log(folder.path("absent")), Contains("absent: cannot open it"));
  CHECK_THROWS_WITH(logger::read_log(folder.path("")), Contains("folder"));
}

}  // namespace
}  // namespace dtr::testing
