#include "engine/chain_finder.h"

#include <algorithm>
#include <ranges>

namespace dtr::engine {
namespace {

// A call that runs by tiles streams tensors down to this part of the room, such as those of a
// narrower type than its own.
constexpr Bytes kPartsToStream = 16;
// For a tensor of many times the usual size, a smaller part is enough. Making way for it would
// evict as many results, and it is too rare for its tiles to cost much.
constexpr Bytes kOutsize = 16;
constexpr Bytes kFinerPartsIfOutsize = 4;

bool is_made_by_rows(const Value& value) {
  return value.producer != nullptr && value.producer->rows && value.bytes > 0 &&
         value.producer->rows.result_bytes == value.bytes;
}

bool has(const auto& values, const Value* value) {
  return std::ranges::find(values, value) != std::ranges::end(values);
}

}  // namespace

void Readers::add(std::span<Value* const> its_inputs, const RowInfo& rows) {
  inputs.insert(inputs.end(), its_inputs.begin(), its_inputs.end());
  if (rows.whole_input >= 0 && rows.whole_input < std::ssize(its_inputs))
    whole.push_back(its_inputs[rows.whole_input]);
  scratch_bytes = std::max(scratch_bytes, rows.scratch_bytes);
  result_bytes += rows.result_bytes;
  narrow_bytes += rows.narrow_bytes;
  is_split = is_split || rows.is_split();
}

void Readers::add(const Operator& op) {
  std::vector<Value*> values;
  for (const Operator::Input& input : op.inputs) values.push_back(input.value);
  add(values, op.rows);
  for (const Operator::Output& further : op.outputs | std::views::drop(1))
    narrow_bytes += further.bytes;
}

Bytes ample_scratch(const TiledRun& run) { return 2 * run.scratch_bytes + run.narrow_bytes; }

bool ChainFinder::can_be_streamed(const Value& value) {
  return value.needs_replay() && is_made_by_rows(value);
}

bool ChainFinder::takes_part_of_the_room(Bytes bytes, Bytes parts) const {
  const Bytes usual = residency_.recomputable_bytes() /
                      std::max<Bytes>(static_cast<Bytes>(graph_.operator_count()), 1);
  if (bytes / kOutsize > usual) parts *= kFinerPartsIfOutsize;
  return bytes > residency_.room() / parts;
}

bool ChainFinder::is_worth_streaming(const Value& value) const {
  return can_be_streamed(value) && (value.born_evicted || streams_everything ||
                                    takes_part_of_the_room(value.bytes, kPartsToStream));
}

TiledRun ChainFinder::find(const Readers& readers, std::span<Value* const> as_if_evicted) const {
  const std::size_t longest = has_split ? kLongestSplitChain : kLongestChain;
  std::vector<const Value*> whole = readers.whole;
  // A value may turn out to be needed whole after it has been taken for streaming.
  for (;;) {
    TiledRun run{.scratch_bytes = readers.scratch_bytes, .narrow_bytes = readers.narrow_bytes};
    const auto is_streamed = [&](const Value* value) {
      return std::ranges::count(run.streamed, value, &TiledRun::Streamed::value) > 0;
    };
    const auto visit = [&](Value* value) {
      if (has(run.sources, value) || is_streamed(value)) return;
      if (has(whole, value) || run.streamed.size() == longest ||
          !(is_worth_streaming(*value) || has(as_if_evicted, value))) {
        return run.sources.push_back(value);
      }
      const Operator& op = *value->producer;
      const auto output = std::ranges::find(op.outputs, value, &Operator::Output::value);
      run.streamed.push_back(
          {value, value->producer, static_cast<std::size_t>(output - op.outputs.begin())});
      run.scratch_bytes = std::max(run.scratch_bytes, op.rows.scratch_bytes);
      if (op.rows.whole_input >= 0) whole.push_back(op.inputs[op.rows.whole_input].value);
    };
    std::ranges::for_each(readers.inputs, visit);
    // NOLINTNEXTLINE(modernize-loop-convert): the list grows meanwhile.
    for (std::size_t i = 0; i < run.streamed.size(); ++i) {
      for (const Operator::Input& input : run.streamed[i].producer->inputs) visit(input.value);
    }
    if (std::ranges::any_of(whole, is_streamed)) continue;
    // A split call's scratch is for a chain. By itself it holds only a block, and copies of inputs.
    if (readers.is_split && run.streamed.empty()) run.scratch_bytes /= 2;
    std::ranges::sort(run.streamed, {}, [](const auto& streamed) { return streamed.value->id; });
    return run;
  }
}

// The bytes that the run takes, without those of sources that could not leave anyway.
Bytes ChainFinder::need_of(const TiledRun& run, const Readers& readers) const {
  Bytes fresh_bytes = readers.result_bytes;
  Bytes source_bytes = 0;
  for (const Value* source : run.sources) {
    if (source->bytes == fresh_bytes && source->producer != nullptr) fresh_bytes = 0;  // A donor.
    if (!source->is_resident() || residency_.can_evict(*source)) source_bytes += source->bytes;
  }
  return source_bytes + fresh_bytes + ample_scratch(run);
}

bool ChainFinder::could_barely_fit(const Readers& readers) const {
  const TiledRun run = find(readers);
  return could_fit(need_of(run, readers) - run.scratch_bytes);
}

bool ChainFinder::could_be_streamed_if_evicted(const Value& value) const {
  return residency_.can_evict(value) && !value.is_stored() && is_made_by_rows(value);
}

bool ChainFinder::evict_to_stream(Value& value) {
  return could_be_streamed_if_evicted(value) && evictor_.try_evict(value);
}

// The latest one that was made whole while there was room. Null if there is none.
Value* ChainFinder::find_source_to_stream(const TiledRun& run, const Readers& readers) const {
  Value* latest = nullptr;
  for (Value* source : run.sources) {
    const bool could_be_streamed = !has(readers.whole, source) &&
                                   could_be_streamed_if_evicted(*source) &&
                                   takes_part_of_the_room(source->bytes, kPartsToStream);
    if (could_be_streamed && (latest == nullptr || source->id > latest->id)) latest = source;
  }
  return latest;
}

// Evicts sources so that they are streamed in turn: until the run fits, or else takes the least.
void ChainFinder::lengthen(const Readers& readers) {
  std::vector<Value*> evicted;
  std::size_t best_count = 0;
  for (Bytes least = kNoLimit; least == kNoLimit || !could_fit(least);) {
    const TiledRun run = find(readers, evicted);
    if (const Bytes need = need_of(run, readers); need < least) {
      least = need;
      best_count = evicted.size();
    }
    Value* const next = find_source_to_stream(run, readers);
    if (next == nullptr || has(evicted, next)) break;
    evicted.push_back(next);
  }
  // Evicting one may free another that is dead.
  std::vector<Value::Handle> handles(best_count);
  for (std::size_t i = 0; i < best_count; ++i) handles[i] = evicted[i]->handle();
  for (const Value::Handle handle : handles) {
    Value* value = graph_.find(handle);
    if (value != nullptr && residency_.can_evict(*value)) evictor_.try_evict(*value);
  }
}

// A sum of two large sources takes less when it is made whole first, as when an adapter's product
// is added to a layer's. Picks the value that saves most so. False if none saves anything.
bool ChainFinder::shorten(Readers& readers) const {
  const TiledRun run = find(readers);
  Bytes least = need_of(run, readers);
  if (could_fit(least)) return false;
  const Value* best = nullptr;
  for (const TiledRun::Streamed& streamed : run.streamed) {
    readers.whole.push_back(streamed.value);
    const Bytes need = need_of(find(readers), readers);
    readers.whole.pop_back();
    // Its making needs the sources that it replaces, so a small saving would be none.
    if (need + streamed.value->bytes / 2 >= least) continue;
    least = need + streamed.value->bytes / 2;
    best = streamed.value;
  }
  if (best != nullptr) readers.whole.push_back(best);
  return best != nullptr;
}

TiledRun ChainFinder::find_one_that_fits(Readers readers) {
  TiledRun run = find(readers);
  if (could_fit(need_of(run, readers))) return run;
  lengthen(readers);
  while (shorten(readers)) {
  }
  return find(readers);
}

}  // namespace dtr::engine
