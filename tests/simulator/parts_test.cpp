#include <catch2/catch.hpp>

#include "../logger/files.h"
#include "simulator/text.h"
#include "simulator/timeline.h"

namespace dtr::simulator {
namespace {

TEST_CASE("A percentage is of the peak, rounded down exactly") {
  CHECK(Budget("50%").resolve(101) == 50);
  CHECK(Budget("29%").resolve(100) == 29);  // 0.29 * 100 is just below 29 in floating point.
  CHECK(Budget("57.3 %").resolve(1000) == 573);
  CHECK(Budget(".5%").resolve(1000) == 5);
  CHECK(Budget("100%").resolve(engine::kNoLimit - 1) == engine::kNoLimit - 1);
  CHECK(Budget("999999%").resolve(engine::kNoLimit / 2) == engine::kNoLimit);
  CHECK(Budget("2KiB").resolve(1) == 2048);
  CHECK(Budget("none").resolve(1) == engine::kNoLimit);
  for (const char* bad :
       {"", "%", ".%", "-5%", "1.2.3%", "nan%", "5%%", "1234567%", "-1", "lots"}) {
    CHECK_THROWS_WITH(Budget(bad), Catch::Contains("'50%'") && Catch::Contains("'2GiB'"));
  }
}

TEST_CASE("Any name stays text") {
  CHECK(csv_field("unet-2") == "unet-2");
  CHECK(csv_field("").empty());
  CHECK(csv_field("  ") == "  ");
  CHECK(csv_field("a,\"b\"") == R"("a,""b""")");
  for (const std::string formula : {"=1+1", "+1", "-1", "@A1", " =1"}) {
    CHECK(csv_field(formula) == std::string("'").append(formula));
  }
  CHECK(html_text("<a b='c' d=\"&\">") == "&lt;a b=&#39;c&#39; d=&quot;&amp;&quot;&gt;");
  CHECK(printable("é\x1B\n\xC2\x9B\xFF") == "é\uFFFD\uFFFD\uFFFD\uFFFD");
  CHECK(shorten("aéb", 2) == "a…");
}

TEST_CASE("Numbers are written for people") {
  CHECK(format_count(999) == "999");
  CHECK(format_count(1234567) == "1,234,567");
  CHECK(format_time(1'250'000) == "1.25 ms");
  CHECK(format_share(1, 0) == "0.0%");
}

TEST_CASE(
    "What came of a constant can be recomputed after the constant is written or handed over") {
  using engine::Event;
  using Kind = Event::Kind;
  const auto call = [](engine::ValueId input, std::vector<engine::Result> results) {
    return Event{
        .call = {.name = "f", .cost = 1}, .inputs = {input}, .results = std::move(results)};
  };
  const bool overwritten = GENERATE(true, false);
  const engine::Trace trace = {
      {.kind = Kind::kConstant, .value = 1, .bytes = 100},
      call(1, {{2, 10}}),
      overwritten ? call(1, {{3, 100, 0}}) : Event{.kind = Kind::kHandOver, .value = 1},
      {.kind = Kind::kEvict, .value = 2},
      call(2, {})};
  logger::Log log;
  log.trace = trace;
  log.annotations.push_back({3, "before the eviction"});
  const Workload workload("late", log);
  CHECK(workload.simulate(Budget(), "lru", 2).result.recomputed_ops == 1);
  CHECK(workload.unlimited_peak == (overwritten ? 210 : 110));
  CHECK(workload.log.trace.at(workload.log.annotations[0].position).kind == Kind::kEvict);
}

TEST_CASE("Recomputation that takes no time still ends as thrashed") {
  logger::Log log;
  constexpr engine::ValueId kLength = 1000;
  log.trace.push_back({.results = {{1, 10}}});
  for (engine::ValueId id = 2; id <= kLength; ++id)
    log.trace.push_back({.inputs = {id - 1}, .results = {{id, 10}}});
  for (engine::ValueId id = kLength; id > 0; --id) log.trace.push_back({.inputs = {id}});
  CHECK(Workload("free", log).simulate(Budget("20"), "lru", 2).status() == "thrashed");
}

TEST_CASE("An untracked peak below the level before it needs no room") {
  logger::Log log;
  log.trace.push_back({.kind = engine::Event::Kind::kUntracked, .bytes = 500});
  log.trace.push_back({.kind = engine::Event::Kind::kUntracked, .bytes = 100, .peaks = {200}});
  CHECK(Workload("falling", log).unlimited_peak == 500);
}

TEST_CASE("A timeline tells who holds the memory and what is recomputed") {
  const Workload workload("paper", logger::read_log(testing::fixture("paper.log")));
  const std::vector<std::string_view> names = {"embed", "pool", "absent"};

  const Timeline unlimited(workload, Budget(), "lru", 2);
  CHECK(unlimited.at_peak(names) == Holdings{100, 1000, 1000, 0, 1000, 1000});
  REQUIRE(unlimited.marks().size() == 1);
  CHECK(unlimited.marks()[0].time == 5000);
  CHECK(unlimited.columns(10, names)[0].peak == 1100);

  const Timeline limited(workload, Budget("3100"), "lru", 2);
  for (const OperatorTotals& op : limited.operators())
    CHECK(op.replays == (op.name == "embed" ? 1 : 0));
  const std::vector<Column> columns = limited.columns(11, names);
  for (std::size_t i = 0; i < columns.size(); ++i) {
    CHECK(columns[i].peak <= 3100);
    CHECK(columns[i].recomputing == Approx(i == 7 ? 1 : 0).margin(1e-9));
  }
}

}  // namespace
}  // namespace dtr::simulator
