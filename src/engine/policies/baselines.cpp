// The simple rules that the others are measured against.

#include <random>

#include "engine/policies/ranked.h"

namespace dtr::engine {
namespace {

// Evicts the lowest cost / (bytes * staleness), counting the value's own operator alone.
class DtrLocal final : public RankedPolicy {
 public:
  DtrLocal() : RankedPolicy(Score::kWeightPerStaleness) {}
};

// Evicts the value with the most bytes.
class Largest final : public RankedPolicy {
 public:
  Largest() : RankedPolicy(Score::kWeight) {}

 private:
  double bound(const Value& value) override { return 1 / static_cast<double>(value.bytes); }
};

// Evicts the value that was used longest ago.
class Lru final : public RankedPolicy {
 public:
  Lru() : RankedPolicy(Score::kWeightPerStaleness) {}

 private:
  double bound(const Value& /*value*/) override { return 1; }
};

// Evicts the value that takes the least time to recompute, per byte (Capuchin's rule).
class Msps final : public RankedPolicy {
 public:
  Msps() : RankedPolicy(Score::kWeight) {}

 private:
  double weight(const Value& value) override {
    return cost_per_byte(value, neighborhood_.ancestor_cost(engine(), value));
  }
};

// Evicts any value, with the same sequence of draws in every step.
class Random final : public AttachedPolicy {
 public:
  double cost_of_dropping(const Value& value) override {
    return Neighborhood().replay_cost(engine(), value);
  }

  Value& choose_victim() override {
    const auto pool = engine().residency().evictable();
    return *pool[generator_() % pool.size()];
  }

  void on_event(const Event& event) override {
    if (event.kind == Event::Kind::kStep) generator_.seed();
  }

 private:
  std::mt19937_64 generator_;  // The standard fixes the sequence from the default seed.
};

}  // namespace

std::unique_ptr<AttachedPolicy> make_dtr_local() { return std::make_unique<DtrLocal>(); }
std::unique_ptr<AttachedPolicy> make_largest() { return std::make_unique<Largest>(); }
std::unique_ptr<AttachedPolicy> make_lru() { return std::make_unique<Lru>(); }
std::unique_ptr<AttachedPolicy> make_msps() { return std::make_unique<Msps>(); }
std::unique_ptr<AttachedPolicy> make_random() { return std::make_unique<Random>(); }

}  // namespace dtr::engine
