#include "runtime/history/dependents.h"

#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>

namespace dtr::runtime {
namespace {

using engine::Value;

bool walk(std::vector<Value*> sources, std::size_t most, bool passes_live_ones,
          std::vector<Value*>& found) {
  ska::flat_hash_set<const engine::Operator*> seen;
  while (!sources.empty()) {
    const Value* source = sources.back();
    sources.pop_back();
    for (const auto& use : source->consumers) {
      if (!seen.insert(use.op).second) continue;
      if (seen.size() > most) return false;
      for (const auto& output : use.op->outputs) {
        if (output.value == nullptr) continue;
        if (output.value->is_live()) found.push_back(output.value);
        if (passes_live_ones || !output.value->is_live()) sources.push_back(output.value);
      }
    }
  }
  return true;
}

std::vector<Value*> list_dependents(std::vector<Value*> sources, bool passes_live_ones) {
  std::vector<Value*> found;
  walk(std::move(sources), std::numeric_limits<std::size_t>::max(), passes_live_ones, found);
  sort_oldest_first(found);
  return found;
}

}  // namespace

void sort_oldest_first(std::vector<Value*>& values) { std::ranges::sort(values, {}, &Value::id); }

bool find_dependents(std::vector<Value*> sources, std::size_t most, std::vector<Value*>& found) {
  return walk(std::move(sources), most, /*passes_live_ones=*/false, found);
}

std::vector<Value*> nearest_live_dependents(std::vector<Value*> sources) {
  return list_dependents(std::move(sources), /*passes_live_ones=*/false);
}

std::vector<Value*> all_live_dependents(std::vector<Value*> sources) {
  return list_dependents(std::move(sources), /*passes_live_ones=*/true);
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
