// Seeded random programs. CheckedDriver throws if a content, a count or the limit is wrong.
#include <algorithm>
#include <catch2/catch.hpp>
#include <random>

#include "checked_driver.h"
#include "engine/policies/registry.h"

namespace dtr::engine::testing {
namespace {

struct Interrupted : std::exception {};

class RandomProgram {
 public:
  RandomProgram(std::string_view policy, Bytes limit, unsigned seed)
      : driver_(policy, limit), policy_(policy), faults_(seed) {
    driver_.during_replay = [this] {
      // The count stands for the runtime's check for thrashing.
      if (++replays_ > 300 || (unruly_ && faults_() % 40 == 0)) throw Interrupted();
    };
  }

  Engine& engine() { return driver_.engine(); }

  void offload_over(const Link& link) {
    link_ = link;
    driver_.store_fails = [this] { return unruly_ && faults_() % 20 == 0; };
    driver_.during_wait = [this] { return unruly_ && faults_() % 3 == 0 && interfere(); };
  }

  // An unruly step has faults, and changes its policy and limit.
  void run_step(unsigned seed, int length, bool unruly) {
    generator_.seed(seed);
    unruly_ = unruly;
    engine().set_link(link_);
    engine().note_step();
    for (int i = 0; i < length; ++i) {
      replays_ = 0;
      picked_.clear();
      try {
        act();
      } catch (const NoRoom&) {
        release(pick());
      } catch (const Interrupted&) {
        release(pick());
      }
      driver_.check_invariants(policy_ == "plan" || policy_ == "auto");
    }
  }

  void release_all_but(std::size_t count) {
    while (live_.size() > count) release(live_.front());
  }

  bool has_rows = false;  // Whether most calls can run by rows.

 private:
  std::size_t draw(std::size_t count) { return generator_() % count; }

  // Mostly a recent value.
  Value* pick() {
    if (live_.empty()) return nullptr;
    const std::size_t range = draw(3) == 0 ? live_.size() : std::min<std::size_t>(live_.size(), 3);
    return picked_.emplace_back(live_[live_.size() - 1 - draw(range)]);
  }

  void release(Value* value) {
    if (std::erase(live_, value) > 0) engine().release(*value);
  }

  void call(bool may_overwrite) {
    CheckedDriver::Values inputs(live_.empty() ? 0 : draw(4));
    std::ranges::generate(inputs, [&] { return pick(); });
    std::vector<Output> outputs(draw(5) == 0 ? 2 * draw(2) : 1);
    for (Output& output : outputs) output.bytes = static_cast<Bytes>(draw(12));
    const bool overwrites = may_overwrite && draw(5) == 0 && !inputs.empty() && !outputs.empty() &&
                            inputs[0]->producer != nullptr;
    if (overwrites) outputs[0] = {inputs[0]->bytes, 0};
    const auto cost = static_cast<Nanos>(draw(100)) * 1'000'000;
    const bool by_rows = has_rows && outputs.size() == 1 && draw(3) > 0;
    if (by_rows && !overwrites) outputs[0].bytes = 12;
    const auto results = by_rows ? driver_.call_by_rows(inputs, outputs[0], cost)
                                 : driver_.call(inputs, outputs, cost);
    if (overwrites) std::erase(live_, inputs[0]);
    live_.insert(live_.end(), results.begin(), results.end());
  }

  // As two threads would: the second call and a release come between the halves of the first.
  void overlap(Value* input) {
    engine().begin_call({&input, 1}, "op");
    try {
      call(false);
    } catch (...) {
      engine().abandon_call({&input, 1});
      throw;
    }
    release(pick());
    live_.push_back(driver_.finish({input}, {{3}}).front());
  }

  // As another thread would, while this one waits for a disk.
  bool interfere() {
    if (live_.empty() || std::exchange(is_interfering_, true)) return false;
    Value* value = live_[faults_() % live_.size()];
    const bool is_in_use = std::ranges::count(picked_, value) > 0;
    const unsigned choice = faults_() % 5;
    try {
      if (choice == 0) engine().evictor().evict_one();
      if (choice == 1) driver_.read({value});
      if (choice == 2) engine().set_policy(find_policy(policy_).make());
      if (choice == 3 && !is_in_use) release(value);
      if (choice == 4 && !is_in_use && !value->is_external()) engine().keep(*value);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): that thread's own failure.
    }
    is_interfering_ = false;
    return true;
  }

  void act() {
    Value* value = pick();
    const std::size_t choice = value == nullptr ? 99 : draw(100);
    if (choice < 25) {
      release(value);
    } else if (choice < 27) {
      engine().anchor(*value);
    } else if (choice < 29) {
      if (!value->is_external()) engine().keep(*value);
    } else if (choice < 31) {
      if (value->producer == nullptr) return;
      driver_.hand_over(*value);
      std::erase(live_, value);
    } else if (choice < 34) {
      if (!value->is_external()) engine().evict(*value);
    } else if (choice < 36) {
      live_.push_back(link_.is_open() ? driver_.constant(9, Placement::kResident)
                                      : driver_.constant(2));
    } else if (choice < 39 && unruly_) {
      overlap(value);
    } else if (choice < 40 && unruly_) {
      policy_ = policies()[draw(policies().size())].name;
      engine().set_policy(find_policy(policy_).make());
    } else if (choice < 41 && unruly_) {
      engine().set_limit(static_cast<Bytes>(60 + draw(200)));
    } else if (choice < 60 && value->is_offloadable() && value->consumers.empty()) {
      driver_.write(*value);
    } else {
      call(true);
    }
  }

  CheckedDriver driver_;
  std::string_view policy_;
  CheckedDriver::Values live_;
  CheckedDriver::Values picked_;  // For the present action.
  bool is_interfering_ = false;
  std::mt19937 generator_;
  std::mt19937 faults_;
  Link link_;
  bool unruly_ = false;
  int replays_ = 0;
};

void check_empty_after_release(RandomProgram& program) {
  program.release_all_but(0);
  program.engine().transfers().free_dead_values();
  CHECK(program.engine().values().empty());
  CHECK(program.engine().graph().operator_count() == 0);
  CHECK(program.engine().resident_bytes() == 0);
  CHECK(program.engine().residency().stored_bytes() == 0);
  CHECK(program.engine().residency().offloadable_bytes() == 0);
}

}  // namespace

TEST_CASE("random programs keep their contents and the limit, and leak nothing") {
  const PolicyEntry policy = GENERATE(from_range(policies().begin(), policies().end()));
  std::int64_t recomputed = 0;
  for (unsigned seed = 0; seed < 30; ++seed) {
    CAPTURE(policy.name, seed);
    RandomProgram program(policy.name, 70 + 5 * seed, seed);
    for (unsigned step = 0; step < 3; ++step) {
      program.run_step(3 * seed + step, 120, seed % 2 == 1);
      program.release_all_but(10);
    }
    check_empty_after_release(program);
    recomputed += program.engine().counters().recomputed_ops;
  }
  CHECK(recomputed > 1000);
}

TEST_CASE("random steps that repeat, are cut short or fail are safe under a plan") {
  const std::string_view policy = GENERATE("plan", "auto");
  for (unsigned seed = 0; seed < 12; ++seed) {
    CAPTURE(policy, seed);
    RandomProgram program(policy, 80, seed);
    for (int step = 0; step < 8; ++step) {
      program.run_step(seed, step == 4 ? 60 : 140, step == 6);
      program.release_all_but(seed % 3 == 0 ? 2 : 0);
    }
    check_empty_after_release(program);
    CHECK(program.engine().counters().recomputed_ops > 0);
  }
}

TEST_CASE("random programs that offload keep their contents and the limit, and leak nothing") {
  const PolicyEntry policy = GENERATE(from_range(policies().begin(), policies().end()));
  std::int64_t fetches = 0;
  std::uint64_t interferences = 0;
  for (unsigned seed = 0; seed < 16; ++seed) {
    CAPTURE(policy.name, seed);
    RandomProgram program(policy.name, 60 + 3 * seed, seed);
    program.offload_over(
        {.bytes_per_second = 50 << (seed % 8), .capacity = seed < 4 ? 40 : kNoLimit});
    for (int step = 0; step < 6; ++step) {
      program.run_step(seed, 120, step == 2 || step == 4);
      program.release_all_but(seed % 3 == 0 ? 2 : 0);
    }
    check_empty_after_release(program);
    fetches += program.engine().counters().fetches;
    interferences += program.engine().context().interferences;
  }
  CHECK(fetches > 100);
  CHECK(interferences > 20);
}

TEST_CASE("random programs that run by rows keep their contents and the limit, and leak nothing") {
  const std::string_view policy = GENERATE("online", "plan", "dtr-eq", "random");
  std::int64_t tiled = 0;
  for (unsigned seed = 0; seed < 40; ++seed) {
    CAPTURE(policy, seed);
    RandomProgram program(policy, 36 + seed, seed);
    program.has_rows = true;
    program.engine().tiling().set_tiles_everything(seed % 5 == 0);
    if (seed % 4 == 0) program.offload_over({.bytes_per_second = 400});
    for (int step = 0; step < 5; ++step) {
      program.run_step(seed, 80, step == 3);
      program.release_all_but(seed % 3 == 0 ? 2 : 0);
    }
    check_empty_after_release(program);
    tiled += program.engine().counters().tiled_ops;
  }
  CHECK(tiled > 1000);
}

}  // namespace dtr::engine::testing
