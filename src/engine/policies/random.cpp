// Evicts any value, with the same sequence of draws in every step.
#include <random>

#include "engine/engine.h"

namespace dtr::engine {
namespace {

class Random final : public Policy {
 public:
  Value& choose_victim() override {
    const auto pool = engine().evictable();
    return *pool[generator_() % pool.size()];
  }

  void on_event(const Event& event) override {
    if (event.kind == Event::Kind::kStep) generator_.seed();
  }

 private:
  std::mt19937_64 generator_;  // The standard fixes the sequence from the default seed.
};

}  // namespace

std::unique_ptr<Policy> make_random() { return std::make_unique<Random>(); }

}  // namespace dtr::engine
