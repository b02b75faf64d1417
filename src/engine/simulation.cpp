#include "engine/simulation.h"

#include <algorithm>
#include <utility>

#include "engine/policies/registry.h"

namespace dtr::engine {
namespace {

// What a replay of a simulated operator allocates.
struct Recorded final : Payload {
  explicit Recorded(const CallInfo& info) : call(info) {}
  const CallInfo& call;
};

const CallInfo& call_of(const Operator& op) {
  return static_cast<const Recorded&>(*op.payload).call;
}

struct Stopped : std::exception {};

// Times max_slowdown. Replays that cost next to nothing would otherwise never count as thrashing.
constexpr double kReplaysPerCall = 10;

std::string_view producer_name(const Value& value) {
  return value.producer != nullptr ? value.producer->name : "";
}

class Simulation final : Memory, Kernels, Carrier {
 public:
  Simulation(const SimulationOptions& options, std::unique_ptr<AttachedPolicy> policy)
      : options_(options), engine_(std::move(policy)) {
    engine_.connect({this, this, this});
    engine_.set_limit(options.limit);
    engine_.set_link(options.link);
    engine_.set_observer(options.observer);
  }

  SimulationResult run(const Trace& trace) {
    for (const Event& event : trace) {
      if (event.kind != Event::Kind::kCall) continue;
      base_cost_ += event.call.cost;
      replays_left_ += kReplaysPerCall * options_.max_slowdown;
    }
    try {
      for (const Event& event : trace) {
        apply(event);
        engine_.transfers().free_dead_values();
      }
    } catch (const Stopped&) {
      result_.failed_operator = running_;
    }
    static_cast<Counters&>(result_) = engine_.counters();
    result_.base_cost = base_cost_;
    result_.recompute_cost += thrashed_cost_;
    return result_;
  }

 private:
  Bytes bytes_in_use() override { return engine_.resident_bytes() + untracked_; }

  bool replay(const Operator& op, std::span<const ReplayOutput> outputs,
              const TiledRun* tiles) override {
    running_ = op.name;
    note_replay(op, tiles != nullptr ? replay_tiles(op, *tiles) : run_whole(op, outputs));
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (outputs[i].steals) report(*op.inputs[op.outputs[i].overwrites].value, -1);
      if (outputs[i].value != nullptr) report(*outputs[i].value, 1);
    }
    return true;
  }

  Bytes run_whole(const Operator& op, std::span<const ReplayOutput> outputs) {
    const CallInfo& call = call_of(op);
    Bytes copies = call.replay_scratch;
    Bytes fresh = 0;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (op.outputs[i].overwrites < 0) {
        fresh += op.outputs[i].bytes;
      } else if (!outputs[i].steals) {
        copies += op.outputs[i].bytes;
      }
    }
    return run_kernel(call, copies, fresh);
  }

  Bytes replay_tiles(const Operator& op, const TiledRun& run) {
    const Bytes peak = run_tiles(run, op.rows.narrow_bytes > 0 ? 0 : op.outputs[0].bytes);
    for (const TiledRun::Streamed& rider : run.riders) {
      if (rider.value != nullptr) report(*rider.value, 1);
    }
    return peak;
  }

  // Returns the most memory in use. A donor's bytes are in use again as the result's.
  Bytes run_tiles(const TiledRun& run, Bytes result_bytes) {
    if (run.donor != nullptr) report(*run.donor, -1);
    const Bytes peak = allocate(result_bytes + run.narrow_bytes + run.scratch_bytes);
    for (const TiledRun::Streamed& streamed : run.streamed) note_replay(*streamed.producer, peak);
    return peak;
  }

  void note_replay(const Operator& op, Bytes peak) {
    const Nanos cost = op.has_run ? op.cost : 0;
    if (is_too_slow(cost) || --replays_left_ < 0) {
      thrashed_cost_ = cost;
      stop(SimulationResult::Status::kThrashed, peak);
    }
    if (options_.probe != nullptr && op.has_run) options_.probe->on_run(call_of(op), peak, true);
  }

  void free(Value& value) override { report(value, -1); }

  bool begin_store(Value& /*value*/) override { return true; }
  bool end_store(Value& /*value*/) override { return true; }
  void end_fetch(Value& /*value*/) override {}

  bool begin_fetch(Value& value, bool /*is_ahead*/) override {
    const std::string_view waiting = std::exchange(running_, "a fetch");
    allocate(value.bytes);
    running_ = waiting;
    report(value, 1);
    return true;
  }

  bool is_too_slow(Nanos more) const {
    const Counters& counters = engine_.counters();
    const Nanos excused =
        options_.waits_are_slowdown ? 0 : counters.transfer_wait - counters.needless_wait;
    return static_cast<double>(counters.lost_time() - excused + more) >
           (options_.max_slowdown - 1) * static_cast<double>(base_cost_ + excused);
  }

  void add_constant(const Event& event) {
    // With no link to fetch it over, it must have been on the device all along.
    const Placement placement = options_.link.is_open() || event.placement == Placement::kFixed
                                    ? event.placement
                                    : Placement::kResident;
    running_ = "a constant";
    if (placement != Placement::kOffloaded) allocate(event.bytes);
    add(event.value, engine_.add_constant(event.bytes, nullptr, placement));
  }

  void apply(const Event& event) {
    switch (event.kind) {
      case Event::Kind::kCall:
        return call(event);
      case Event::Kind::kConstant:
        return add_constant(event);
      case Event::Kind::kRelease:
        return engine_.release(take(event.value));
      case Event::Kind::kAnchor:
        return engine_.anchor(live(event.value));
      case Event::Kind::kKeep:
      case Event::Kind::kHandOver:
        return untrack(take(event.value), event.kind);
      case Event::Kind::kEvict:
        engine_.evict(live(event.value));
        return;
      case Event::Kind::kUntracked:
        running_ = "untracked memory";
        for (const Bytes peak : event.peaks) allocate(std::max<Bytes>(peak - untracked_, 0));
        untracked_ = event.bytes;
        result_.peak_bytes = std::max(result_.peak_bytes, bytes_in_use());
        return engine_.note_untracked(event.peaks, event.bytes);
      case Event::Kind::kBackward:
        return engine_.note_backward();
      case Event::Kind::kStep:
        return engine_.note_step();
    }
  }

  void call(const Event& event) {
    inputs_.clear();
    for (const ValueId id : event.inputs) inputs_.push_back(&live(id));
    CallByRows by_rows{.rows = event.call.rows};
    if (by_rows.rows) {
      begin_by_rows(event, by_rows);
    } else {
      engine_.begin_call(inputs_, event.call.name);
    }
    running_ = event.call.name;
    results_.clear();
    Bytes fresh = 0;
    for (const Result& result : event.results) {
      results_.push_back({.bytes = result.bytes,
                          .overwrites = result.overwrites,
                          .born_evicted = by_rows.way == Way::kBornEvicted});
      if (result.overwrites < 0) fresh += result.bytes;
      if (result.overwrites >= 0) engine_.transfers().end_store(*inputs_[result.overwrites]);
    }
    for (const ValueId id : event.written) {
      if (live(id).is_offloadable()) engine_.begin_overwrite(live(id));
    }
    const bool has_new_rows = by_rows.overwrites < 0 && by_rows.rows.narrow_bytes == 0;
    const Bytes new_bytes = has_new_rows ? std::max(fresh, by_rows.rows.result_bytes) : 0;
    const Bytes peak = by_rows.way == Way::kWhole         ? run_kernel(event.call, 0, fresh)
                       : by_rows.way == Way::kBornEvicted ? bytes_in_use()
                                                          : run_tiles(by_rows.run, new_bytes);
    engine_.end_tiles(by_rows, /*has_run=*/true);
    if (engine_.counters().transfer_wait > 0 && is_too_slow(0)) {
      stop(SimulationResult::Status::kThrashed, peak);
    }
    if (options_.probe != nullptr) options_.probe->on_run(event.call, peak, false);
    for (const Result& result : event.results) {
      if (result.overwrites < 0) continue;
      if (const Value& old = take(event.inputs[result.overwrites]); old.is_resident())
        report(old, -1);
    }

    engine_.end_call(inputs_, {}, event.call, results_,
                     results_.empty() ? nullptr : std::make_unique<Recorded>(event.call));
    for (std::size_t i = 0; i < results_.size(); ++i) {
      add(event.results[i].id, *results_[i].value);
    }
  }

  void begin_by_rows(const Event& event, CallByRows& call) {
    for (const Result& result : event.results)
      call.overwrites = std::max(call.overwrites, result.overwrites);
    if (!event.written.empty()) {
      call.overwrites = static_cast<int>(std::ranges::find(event.inputs, event.written[0]) -
                                         event.inputs.begin());
    }
    call.rows.may_be_born_evicted =
        call.rows.may_be_born_evicted && !event.results.empty() && event.written.empty();
    engine_.begin_call(inputs_, event.call.name, &call);
    engine_.begin_tiles(inputs_, event.call.name, call);
  }

  void untrack(Value& value, Event::Kind kind) {
    const Bytes bytes = value.bytes;
    const std::string_view producer = producer_name(value);
    if (kind == Event::Kind::kHandOver) {
      engine_.restore_as_planned(value);
      engine_.hand_over(value);
    } else {
      engine_.keep(value);
      engine_.release(value);
    }
    untracked_ += bytes;
    if (options_.probe != nullptr) options_.probe->on_residency(producer, -bytes);
  }

  // Returns the most memory in use while the kernel runs.
  Bytes run_kernel(const CallInfo& call, Bytes copies, Bytes fresh) {
    Bytes peak = copies > 0 ? allocate(copies) : bytes_in_use();
    if (call.allocations.empty() && fresh > 0) peak = std::max(peak, allocate(copies + fresh));
    for (const Bytes mark : call.allocations) peak = std::max(peak, allocate(copies + mark));
    return peak;
  }

  // Returns the memory in use with `bytes` on top of what bytes_in_use() counts.
  Bytes allocate(Bytes bytes) {
    const bool fits = engine_.evictor().make_room(bytes);
    const Bytes in_use = bytes_in_use() + bytes;
    if (!fits) stop(SimulationResult::Status::kOutOfMemory, in_use);
    result_.peak_bytes = std::max(result_.peak_bytes, in_use);
    return in_use;
  }

  [[noreturn]] void stop(SimulationResult::Status status, Bytes needed) {
    result_.status = status;
    result_.needed_bytes = needed;
    throw Stopped{};
  }

  void add(ValueId id, Value& value) {
    if (id >= values_.size()) values_.resize(2 * id + 1);
    values_[id] = &value;
    if (value.is_resident()) report(value, 1);
  }

  Value& live(ValueId id) const {
    DTR_REQUIRE(id < values_.size() && values_[id] != nullptr);
    return *values_[id];
  }

  Value& take(ValueId id) {
    Value& value = live(id);
    values_[id] = nullptr;
    return value;
  }

  void report(const Value& value, int sign) const {
    if (options_.probe == nullptr) return;
    options_.probe->on_residency(producer_name(value), sign * value.bytes);
  }

  const SimulationOptions& options_;
  Engine engine_;
  SimulationResult result_;
  Nanos base_cost_ = 0;
  Bytes untracked_ = 0;
  double replays_left_ = 0;
  Nanos thrashed_cost_ = 0;  // Of the replay that passed max_slowdown.
  std::string_view running_;
  std::vector<Value*> values_;  // By id.
  std::vector<Value*> inputs_;
  std::vector<NewValue> results_;
};

}  // namespace

SimulationResult simulate(const Trace& trace, const SimulationOptions& options) {
  std::unique_ptr<AttachedPolicy> policy = find_policy(options.policy).make();
  if (options.foresight) policy->foresee(trace, options.limit, options.link);
  return simulate(trace, options, std::move(policy));
}

SimulationResult simulate(const Trace& trace, const SimulationOptions& options,
                          std::unique_ptr<AttachedPolicy> policy) {
  return Simulation(options, std::move(policy)).run(trace);
}

}  // namespace dtr::engine
