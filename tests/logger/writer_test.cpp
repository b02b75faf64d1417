#include <sys/resource.h>
#include <sys/wait.h>

#include <catch2/catch.hpp>
#include <csignal>
#include <nlohmann/json.hpp>
#include <random>
#include <set>

#include "files.h"
#include "logger/format.h"
#include "traces.h"

namespace dtr::testing {
namespace {

using engine::Event;
using engine::Trace;
using engine::ValueId;
using Kind = Event::Kind;

// Makes the same program for a seed, whatever the stride between its ids.
class RandomTrace {
 public:
  RandomTrace(unsigned seed, ValueId stride) : random_(seed), stride_(stride) {}

  Trace make(int length) {
    Trace trace;
    while (std::ssize(trace) < length) {
      const auto kind = below(2) == 0 ? Kind::kCall : static_cast<Kind>(below(10));
      Event event{.kind = kind};
      if (kind == Kind::kCall) {
        fill_call(event);
      } else if (kind == Kind::kConstant) {
        event = {.kind = kind, .value = add_value(), .bytes = below(1000)};
      } else if (kind == Kind::kUntracked) {
        event = {.kind = kind, .bytes = below(1000), .peaks = rising()};
      } else if (kind != Kind::kBackward && kind != Kind::kStep) {
        if (live_.empty()) continue;
        event.value = pick();
        if (kind != Kind::kAnchor && kind != Kind::kEvict) std::erase(live_, event.value);
      }
      trace.push_back(event);
    }
    return trace;
  }

 private:
  int below(std::size_t bound) { return static_cast<int>(random_() % bound); }
  ValueId pick() { return live_[below(live_.size())]; }
  ValueId add_value() { return live_.emplace_back(last_id_ += stride_); }

  std::vector<engine::Bytes> rising() {
    std::vector<engine::Bytes> sizes(below(3));
    engine::Bytes size = 0;
    for (engine::Bytes& each : sizes) each = size += below(1000) + 1;
    return sizes;
  }

  void fill_call(Event& event) {
    constexpr std::array kNames = {"aten::add.Tensor", "", "a \"b\"\\\n\té"};
    event.call = {kNames[below(3)],
                  random_(),
                  below(3),
                  rising(),
                  below(2),
                  below(3),
                  std::vector<int>(below(3), below(9))};
    for (int count = below(4); count > 0 && !live_.empty(); --count) event.inputs.push_back(pick());
    engine::RowInfo rows{.result_bytes = below(9),
                         .whole_bytes = below(9),
                         .narrow_bytes = below(9),
                         .may_be_born_evicted = below(2) == 0};
    if (below(2) == 0) {
      event.call.rows = rows;
      event.call.rows.scratch_bytes = 1 + below(9);
    }
    if (below(2) == 0) {
      rows.whole_input = static_cast<std::int16_t>(below(event.inputs.size() + 1) - 1);
      rows.waits = rows.may_be_born_evicted && below(2) == 0;
      event.call.split = {1 + below(9), below(9), 1 + below(9), below(9),
                          below(9),     below(9), below(9),     rows};
    }
    for (int count = below(4); count > 0; --count) {
      int overwrites = below(event.inputs.size() + 1) - 1;
      if (overwrites >= 0 && std::erase(live_, event.inputs[overwrites]) == 0) overwrites = -1;
      event.results.push_back({add_value(), below(1000), overwrites});
    }
  }

  std::mt19937_64 random_;
  ValueId stride_;
  ValueId last_id_ = 0;
  std::vector<ValueId> live_;
};

// Follows a log as a reader that knows only the paper's format would.
void check_paper_format(const std::string& text) {
  std::istringstream lines(text);
  const auto next = [&lines] {
    std::string line;
    return std::getline(lines, line) ? nlohmann::json::parse(line) : nlohmann::json();
  };
  std::set<std::string> names;
  const auto follow = [&](const char* kind, const nlohmann::json& name) {
    const auto record = next();
    REQUIRE((record.at("INSTRUCTION") == kind && record.at("NAME") == name));
    return std::stoll(record.at(kind).get<std::string>());
  };
  const auto define = [&](const nlohmann::json& name) {
    REQUIRE(names.insert(name.get<std::string>()).second);
    REQUIRE(follow("MEMORY", name) >= 0);
  };
  REQUIRE(next().at("ANNOTATION") == "START");
  for (auto record = next(); !record.is_null(); record = next()) {
    const auto kind = record.at("INSTRUCTION").get<std::string>();
    if (kind == "CALL" || kind == "MUTATE") {
      REQUIRE(record.at("TIME").is_string());
      for (const auto& name : record.at("ARGS")) REQUIRE(names.contains(name.get<std::string>()));
    }
    if (kind == "CALL") {
      REQUIRE_FALSE(record.at("RESULT").empty());
      for (const auto& name : record.at("RESULT")) {
        define(name);
        REQUIRE(follow("ALIAS", name) < std::ssize(record.at("ARGS")));
      }
    } else if (kind == "MUTATE") {
      for (const auto& index : record.at("MUTATE")) REQUIRE(index.is_number_integer());
    } else if (kind == "CONSTANT") {
      define(record.at("NAME"));
    } else if (kind == "RELEASE") {
      REQUIRE(names.erase(record.at("NAME").get<std::string>()) == 1);
    } else {
      REQUIRE((kind == "ANNOTATE" && record.at("ANNOTATION").is_string()));
    }
  }
}

auto open_log(const std::string& path, const logger::LogHeader& header) {
  const auto at_once = [](const std::function<void()>& write) { write(); };
  return logger::begin_log(std::make_shared<logger::LogFile>(path, at_once), header);
}

struct Recording {
  ScratchFolder folder;
  std::string path = folder.path("test.log");
};

TEST_CASE_METHOD(Recording,
                 "Any trace reads back event for event, and stays in the paper's format") {
  const unsigned seed = GENERATE(range(0U, 40U));
  constexpr int kLength = 500;
  const auto writer = open_log(path, {.untracked = seed});
  std::size_t written = 0;
  for (const Event& event : RandomTrace(seed, 7).make(kLength)) {
    writer->on_event(event);
    if (seed % 2 == 0 && ++written % 97 == 0) {
      writer->drain_to_file()->flush();
      REQUIRE(logger::read_log(path).trace.size() == written + 1);
    }
  }
  writer->end(logger::Ending::kComplete, {});

  Trace expected = RandomTrace(seed, 1).make(kLength);
  expected.insert(expected.begin(), {.kind = Kind::kUntracked, .bytes = seed});
  const logger::Log log = logger::read_log(path);
  CHECK(describe(log.trace) == describe(expected));
  CHECK(log.warnings.empty());
  CHECK(log.annotations.empty());
  CHECK(log.header.limit == engine::kNoLimit);
  check_paper_format(read_file(path));
}

TEST_CASE_METHOD(Recording, "The writer reproduces the fixture of the current version") {
  const std::string original = fixture("version" + std::to_string(logger::kFormatVersion) + ".log");
  const logger::Log log = logger::read_log(original);
  auto writer = open_log(path, log.header);
  for (std::size_t i = 1; i < log.trace.size(); ++i) {
    if (i == log.annotations.at(0).position) writer->annotate(log.annotations[0].text);
    writer->on_event(log.trace[i]);
  }
  writer.reset();
  // The fixture is older than the END record, which its version allows but does not need.
  CHECK(read_file(path) ==
        replace_all(read_file(original), R"("example"})", R"("example","HAS_END":true})") +
            R"({"INSTRUCTION":"ANNOTATE","ANNOTATION":"END","OUTCOME":"complete"})" + "\n");
}

TEST_CASE_METHOD(Recording, "An annotation is only ever text") {
  const std::string text = GENERATE("START", "BACKWARD", "DTR_LOG", "STEP", "PIN", "UNTRACKED",
                                    "NOTE", "", "\"}\n{\\", "é\x01");
  const auto writer = open_log(path, {});
  writer->annotate(text);
  writer->annotate("bad \xFF");
  writer->annotate(std::string(logger::kMaxLineBytes, 'a'));
  writer->drain_to_file()->flush();
  const logger::Log log = logger::read_log(path);
  REQUIRE(log.annotations.size() == 3);
  CHECK(log.annotations[0].text == text);
  CHECK(log.annotations[1].text == "bad \uFFFD");
  CHECK(log.annotations[2].text.size() == 1 << 20);
  CHECK(log.trace.size() == 1);
}

TEST_CASE_METHOD(Recording, "A forked child writes nothing to its parent's log") {
  auto writer = open_log(path, {});
  const std::string before = read_file(path);
  writer->annotate("buffered");
  const pid_t child = fork();
  if (child == 0) {
    writer->annotate("later");
    writer->drain_to_file()->flush();
    writer.reset();
    _exit(0);
  }
  int status = -1;
  REQUIRE((waitpid(child, &status, 0) == child && status == 0));
  CHECK(read_file(path) == before);
  CHECK(logger::read_log(path).version == logger::kFormatVersion);
}

TEST_CASE_METHOD(Recording, "Text is written when the scheduler says, and always in order") {
  std::vector<std::function<void()>> writes;
  const auto file = std::make_shared<logger::LogFile>(
      path, [&](std::function<void()> write) { writes.push_back(std::move(write)); });
  file->add("first ");
  file->add("second");
  CHECK(read_file(path).empty());
  writes.at(1)();
  writes.at(0)();
  writes.clear();
  CHECK(read_file(path) == "first second");
}

TEST_CASE_METHOD(Recording, "A failed write shows at flush, and leaves a readable log") {
  CHECK_THROWS_AS(open_log(folder.path("absent/test.log"), {}), std::system_error);

  const auto writer = open_log(path, {});
  const Trace trace = RandomTrace(1, 1).make(2000);
  rlimit original{};
  getrlimit(RLIMIT_FSIZE, &original);
  const rlimit small{5000, original.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  for (const Event& event : trace) writer->on_event(event);
  setrlimit(RLIMIT_FSIZE, &original);
  std::signal(SIGXFSZ, handler);

  CHECK_THROWS_WITH(writer->drain_to_file()->flush(),
                    Catch::Contains("cannot write the log " + path));
  CHECK(read_file(path).size() == small.rlim_cur);
  CHECK(logger::read_log(path).trace.size() > 10);
}

}  // namespace
}  // namespace dtr::testing
