#include "runtime/history/dependents.h"

#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>

namespace dtr::runtime {
namespace {

using engine::Value;

constexpr std::size_t kAnyNumber = std::numeric_limits<std::size_t>::max();

// Appends the live values that it meets to `found`, and returns the ids of the operators. It gives
// up once there are more than `most` of those.
ska::flat_hash_set<std::uint64_t> walk(std::vector<Value*> sources, std::size_t most,
                                       bool passes_live_ones, std::vector<Value*>& found) {
  ska::flat_hash_set<std::uint64_t> seen;
  while (!sources.empty()) {
    const Value* source = sources.back();
    sources.pop_back();
    for (const auto& use : source->consumers) {
      if (!seen.insert(use.op->id).second) continue;
      if (seen.size() > most) return seen;
      for (const auto& output : use.op->outputs) {
        if (output.value == nullptr) continue;
        if (output.value->is_live()) found.push_back(output.value);
        if (passes_live_ones || !output.value->is_live()) sources.push_back(output.value);
      }
    }
  }
  return seen;
}

std::vector<Value*> list_dependents(std::vector<Value*> sources, bool passes_live_ones) {
  std::vector<Value*> found;
  walk(std::move(sources), kAnyNumber, passes_live_ones, found);
  sort_oldest_first(found);
  return found;
}

}  // namespace

void sort_oldest_first(std::vector<Value*>& values) { std::ranges::sort(values, {}, &Value::id); }

bool find_dependents(std::vector<Value*> sources, std::size_t most, std::vector<Value*>& found) {
  return walk(std::move(sources), most, /*passes_live_ones=*/false, found).size() <= most;
}

std::vector<Value*> nearest_live_dependents(std::vector<Value*> sources) {
  return list_dependents(std::move(sources), /*passes_live_ones=*/false);
}

std::vector<Value*> all_live_dependents(std::vector<Value*> sources) {
  return list_dependents(std::move(sources), /*passes_live_ones=*/true);
}

std::vector<std::uint64_t> all_dependent_operators(Value& source) {
  std::vector<Value*> live;
  const auto ids = walk({&source}, kAnyNumber, /*passes_live_ones=*/true, live);
  return {ids.begin(), ids.end()};
}

bool costs_more_memory_than_it_frees(const Value& value, Bytes recomputable_bytes) {
  c10::SmallVector<const engine::Operator*, kMostOperatorsNearby> near;
  if (value.producer != nullptr) near.push_back(value.producer);
  for (std::size_t i = 0; i < near.size(); ++i) {
    for (const engine::Operator::Input& input : near[i]->inputs) {
      const Value& source = *input.value;
      if (source.producer == nullptr) continue;
      if (source.bytes > recomputable_bytes - (source.is_live() ? source.bytes : 0)) return true;
      if (near.size() < kMostOperatorsNearby &&
          std::ranges::find(near, source.producer) == near.end()) {
        near.push_back(source.producer);
      }
    }
  }
  return false;
}

}  // namespace dtr::runtime
