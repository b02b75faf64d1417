#include "checked_driver.h"
#include "engine/policies/registry.h"

#include <algorithm>
#include <optional>
#include <string>

namespace dtr::engine::testing {
namespace {

struct Buffer final : Payload {
  explicit Buffer(std::uint64_t first) : expected(first), contents(first) {}
  std::uint64_t expected;
  std::optional<std::uint64_t> contents;
  std::optional<std::uint64_t> copy;
};

struct Kernel final : Payload {
  explicit Kernel(std::uint64_t number) : seed(number) {}
  std::uint64_t seed;
};

Buffer& buffer_of(const Value& value) { return static_cast<Buffer&>(*value.payload); }

std::uint64_t mix(std::uint64_t a, std::uint64_t b) { return (a ^ b) * 0x100000001b3 + (a >> 31); }

// Far cheaper than an assertion of Catch2, of which these tests would need millions.
void require(bool condition, const char* what) {
  if (!condition) throw std::logic_error(std::string("violated: ") + what);
}

std::uint64_t contents_in(const TiledRun& run, const Value& value);

std::uint64_t state_after(const Operator& op, const TiledRun& run) {  // NOLINT(misc-no-recursion)
  std::uint64_t state = static_cast<const Kernel&>(*op.payload).seed;
  for (const Operator::Input& input : op.inputs) state = mix(state, contents_in(run, *input.value));
  return state;
}

// A value as a run by tiles reads it: streamed, from the donor's buffer, or resident.
std::uint64_t contents_in(const TiledRun& run, const Value& value) {  // NOLINT(misc-no-recursion)
  const auto streamed = std::ranges::find(run.streamed, &value, &TiledRun::Streamed::value);
  if (streamed != run.streamed.end()) return mix(state_after(*streamed->producer, run), 0);
  return &value == run.donor ? buffer_of(value).contents.value_or(0) : checked_contents(value);
}

}  // namespace

std::uint64_t checked_contents(const Value& value) {
  const Buffer& buffer = buffer_of(value);
  require(value.is_resident() && buffer.contents == buffer.expected,
          "a value has its first contents");
  return buffer.expected;
}

CheckedDriver::CheckedDriver(std::string_view policy, Bytes limit)
    : engine_(find_policy(policy).make()) {
  engine_.connect({this, this, this});
  engine_.set_limit(limit);
}

Value* CheckedDriver::constant(Bytes bytes, Placement placement) {
  allocate(bytes);
  return &engine_.add_constant(bytes, std::make_unique<Buffer>(++calls_), placement);
}

CheckedDriver::Values CheckedDriver::call(const Values& inputs, const std::vector<Output>& outputs,
                                          Nanos cost) {
  engine_.begin_call(inputs, "op");
  return finish(inputs, outputs, cost);
}

Value* CheckedDriver::compute(const Values& inputs, Bytes bytes, Nanos cost) {
  return call(inputs, {{bytes}}, cost).front();
}

CheckedDriver::Values CheckedDriver::call_by_rows(const Values& inputs, const Output& output,
                                                  Nanos cost) {
  const Bytes fresh = output.overwrites < 0 ? output.bytes : 0;
  CallByRows by_rows{.rows = {.scratch_bytes = 1,
                              .result_bytes = output.bytes,
                              .whole_bytes = fresh,
                              .may_be_born_evicted = cost % 3 > 0},
                     .overwrites = output.overwrites};
  engine_.begin_call(inputs, "op", &by_rows);
  engine_.begin_tiles(inputs, "op", by_rows);
  return finish(inputs, {output}, cost, by_rows);
}

CheckedDriver::Values CheckedDriver::finish(const Values& inputs,
                                            const std::vector<Output>& outputs, Nanos cost,
                                            CallByRows by_rows) {
  const bool is_unborn = by_rows.way == Way::kBornEvicted;
  const std::uint64_t seed = ++calls_;
  std::uint64_t state = seed;
  for (const Value* input : inputs) {
    const std::uint64_t expected = buffer_of(*input).expected;
    require(is_unborn || contents_in(by_rows.run, *input) == expected, "a call reads its inputs");
    state = mix(state, expected);
  }
  if (by_rows.run.donor != nullptr) free(*by_rows.run.donor);
  Bytes fresh = by_rows.run.scratch_bytes;
  for (const Output& output : outputs) fresh += output.overwrites < 0 ? output.bytes : 0;
  try {
    if (!is_unborn) allocate(fresh);
  } catch (const NoRoom&) {
    engine_.end_tiles(by_rows, /*has_run=*/false);
    engine_.abandon_call(inputs);
    throw;
  }
  engine_.end_tiles(by_rows, /*has_run=*/true);
  std::vector<NewValue> results;
  for (const Output& output : outputs) {
    if (output.overwrites >= 0) {
      engine_.transfers().end_store(*inputs[output.overwrites]);
      buffer_of(*inputs[output.overwrites]).contents.reset();
    }
    auto buffer = std::make_unique<Buffer>(mix(state, results.size()));
    if (is_unborn) buffer->contents.reset();
    results.push_back({output.bytes, output.overwrites, std::move(buffer), nullptr, is_unborn});
  }
  engine_.end_call(inputs, {}, {.name = "op", .cost = cost, .rows = by_rows.rows}, results,
                   std::make_unique<Kernel>(seed));
  Values values(results.size());
  std::ranges::transform(results, values.begin(), &NewValue::value);
  return values;
}

void CheckedDriver::hand_over(Value& value) {
  engine_.restore(value);
  checked_contents(value);
  engine_.transfers().end_store(value);
  buffer_of(value).contents.reset();
  engine_.hand_over(value);
}

void CheckedDriver::write(Value& constant) {
  const Values inputs{&constant};
  engine_.begin_call(inputs, "op");
  engine_.begin_overwrite(constant);
  buffer_of(constant).contents = buffer_of(constant).expected = mix(checked_contents(constant), 1);
  finish(inputs, {});
}

bool CheckedDriver::begin_store(Value& value) {
  require(!buffer_of(value).copy, "a value is stored once");
  return !store_fails();
}

// As late as a real transfer could read them.
bool CheckedDriver::end_store(Value& value) {
  const std::uint64_t contents = checked_contents(value);
  if (store_fails()) return false;
  buffer_of(value).copy = contents;
  return true;
}

bool CheckedDriver::wait_for(const Value& /*value*/) { return !during_wait || !during_wait(); }

bool CheckedDriver::begin_fetch(Value& value, bool /*is_ahead*/) {
  allocate(value.bytes);
  if (!value.is_offloaded()) return false;
  require(!buffer_of(value).contents, "a value has one buffer");
  buffer_of(value).contents = 0;
  return true;
}

void CheckedDriver::end_fetch(Value& value) { buffer_of(value).contents = buffer_of(value).copy; }

void CheckedDriver::discard_copy(Value& value) { buffer_of(value).copy.reset(); }

bool CheckedDriver::replay(const Operator& op, std::span<const ReplayOutput> outputs,
                           const TiledRun* tiles) {
  if (tiles != nullptr) return replay_by_tiles(op, outputs, *tiles);
  std::uint64_t state = static_cast<const Kernel&>(*op.payload).seed;
  for (const Operator::Input& input : op.inputs) state = mix(state, checked_contents(*input.value));
  Bytes fresh = 0;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].steals) free(*op.inputs[op.outputs[i].overwrites].value);
    fresh += outputs[i].steals ? 0 : op.outputs[i].bytes;
  }
  if (during_replay) during_replay();
  allocate(fresh);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    Value* value = outputs[i].value;
    if (value != nullptr && value->needs_replay()) buffer_of(*value).contents = mix(state, i);
  }
  return true;
}

bool CheckedDriver::replay_by_tiles(const Operator& op, std::span<const ReplayOutput> outputs,
                                    const TiledRun& run) {
  const std::uint64_t state = state_after(op, run);
  if (run.donor != nullptr) free(*run.donor);
  if (during_replay) during_replay();
  allocate(op.outputs[0].bytes + run.scratch_bytes);
  Value* value = outputs[0].value;
  if (value != nullptr && value->needs_replay()) buffer_of(*value).contents = mix(state, 0);
  return true;
}

void CheckedDriver::free(Value& value) {
  require(buffer_of(value).contents.has_value(), "a buffer is freed once");
  require(!value.is_anchored() && !value.is_external(), "pinned and kept values stay");
  buffer_of(value).contents.reset();
}

void CheckedDriver::allocate(Bytes bytes) {
  if (!engine_.evictor().make_room(bytes)) throw NoRoom();
  require(bytes_in_use() + bytes <= engine_.limit(), "the limit holds");
  peak_ = std::max(peak_, bytes_in_use() + bytes);
}

void CheckedDriver::check_invariants(bool policy_may_keep) {
  engine_.transfers().free_dead_values();
  Bytes resident = 0;
  Bytes recomputable = 0;
  Bytes stored = 0;
  std::size_t evictable = 0;
  for (const Value* value : engine_.values()) {
    const bool made = value->producer != nullptr;
    const bool is_arriving = value->is_fetching();
    require((value->is_resident() || is_arriving) == buffer_of(*value).contents.has_value(),
            "residency is true");
    require(made || !value->needs_replay(), "no constant is lost");
    if (value->is_stored()) stored += value->bytes;
    if (is_arriving) resident += value->bytes;
    require(value->is_live() || value->locks > 0 || !value->consumers.empty(),
            "no garbage is left");
    require(value->pending == 0, "no replay is left");
    const auto demand = std::ranges::count_if(value->consumers, [](const Value::Use& use) {
      return std::ranges::any_of(use.op->outputs, [](const Operator::Output& output) {
        return output.value != nullptr && output.value->wanted;
      });
    });
    require(value->demand == demand, "demand counts the readers with a wanted output");
    const bool needed = value->is_live() || demand > 0;
    require(value->wanted == (needed && value->needs_replay()),
            "what is needed and missing is wanted");
    if (made && value->is_live()) recomputable += value->bytes;
    if (!value->is_resident()) continue;
    resident += value->bytes;
    if (!made || value->locks > 0) continue;
    require(needed || policy_may_keep || value->is_stored(),
            "a dead value that nothing needs is freed");
    if (!value->is_anchored() && value->bytes > 0) ++evictable;
  }
  require(resident == engine_.resident_bytes(), "resident bytes add up");
  require(stored == engine_.residency().stored_bytes(), "stored bytes add up");
  require(recomputable == engine_.residency().recomputable_bytes(), "recomputable bytes add up");
  require(evictable == engine_.residency().evictable().size(), "the evictable values are listed");
}

}  // namespace dtr::engine::testing
