// Like dtr, but with the evicted values kept in undirected components that merge and never split.
#include <algorithm>
#include <utility>

#include "engine/policies/ranked.h"

namespace dtr::engine {
namespace {

class DtrEq final : public RankedPolicy {
 public:
  DtrEq() : RankedPolicy(Score::kWeightPerStaleness) { set_reads_trace(true); }

  Value& choose_victim() override {
    if (!tracking_) rebuild();
    return RankedPolicy::choose_victim();
  }

  void on_event(const Event& event) override {
    RankedPolicy::on_event(event);
    // Components of values that are gone pile up, so start afresh now and then.
    if (event.kind == Event::Kind::kStep ||
        components_.size() > 16 * engine().graph().operator_count() + 1024) {
      tracking_ = false;
    }
  }

  void on_changed(Value& value) override {
    RankedPolicy::on_changed(value);
    if (!tracking_ || value.is_resident() == (component_of_.get(value) == kNone)) return;
    if (value.is_resident()) {
      leave(value);
    } else {
      join(value);
    }
  }

  void on_destroyed(Value& value) override {
    if (tracking_) leave(value);
  }

 private:
  static constexpr std::size_t kNone = Value::kNowhere;

  struct Component {
    std::size_t parent;
    Nanos cost;
    std::uint64_t visit = 0;
  };

  double weight(const Value& value) override {
    const std::uint64_t mark = engine().graph().new_visit();
    Nanos cost = 0;
    for_adjacent_roots(value, [&](std::size_t root) {
      if (std::exchange(components_[root].visit, mark) != mark) cost += components_[root].cost;
    });
    return cost_per_byte(value, static_cast<double>(cost));
  }

  void rebuild() {
    tracking_ = true;
    components_.clear();
    component_of_ = {};
    for (const Value* value : engine().values()) {
      if (!value->is_resident()) join(*value);
    }
  }

  void join(const Value& value) {
    if (value.producer == nullptr) return;
    std::size_t own = components_.size();
    component_of_[value] = own;
    components_.push_back({own, value.producer->cost});
    for_adjacent_roots(value, [&](std::size_t root) {
      if (root == own) return;
      const auto [older, newer] = std::minmax({root, own});
      components_[newer].parent = older;
      components_[older].cost += components_[newer].cost;
      own = older;
    });
  }

  void leave(const Value& value) {
    if (component_of_.get(value) == kNone) return;
    const std::size_t component = std::exchange(component_of_[value], kNone);
    components_[find(component)].cost -= value.producer->cost;
  }

  std::size_t find(std::size_t node) {
    while (components_[node].parent != node) {
      node = components_[node].parent = components_[components_[node].parent].parent;
    }
    return node;
  }

  template <typename Visit>
  void for_adjacent_roots(const Value& value, Visit visit) {
    const auto reach = [&](const Value* other) {
      const std::size_t component = other != nullptr ? component_of_.get(*other) : kNone;
      if (component != kNone) visit(find(component));
    };
    for (const Operator::Input& input : value.producer->inputs) reach(input.value);
    for (const Value::Use& use : value.consumers) {
      for (const Operator::Output& output : use.op->outputs) reach(output.value);
    }
  }

  bool tracking_ = false;
  std::vector<Component> components_;
  SlotTable<std::size_t, kNone> component_of_;
};

}  // namespace

std::unique_ptr<AttachedPolicy> make_dtr_eq() { return std::make_unique<DtrEq>(); }

}  // namespace dtr::engine
