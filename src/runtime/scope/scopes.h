#pragma once

#include <dtr/explanation.h>
#include <dtr/stats.h>

#include <exception>
#include <memory>
#include <thread>
#include <unordered_map>
#include <vector>

#include "device/device.h"
#include "engine/engine.h"
#include "logger/log_writer.h"
#include "runtime/scope/settings.h"
#include "runtime/scope/snapshot.h"

namespace dtr::runtime {

// A scope is nested only in those of its own opener. Those of other openers hold beside it.
struct Opener {
  std::thread::id thread = std::this_thread::get_id();
  std::uint64_t task = 0;  // Names an asyncio task, if one is running.

  bool operator==(const Opener&) const = default;
};

// One `with` block, or one dtr::Budget.
struct Scope {
  c10::Device device;
  Settings settings;
  Opener opener;
  Stats stats;
  std::unique_ptr<logger::LogWriter> log;
  logger::Ending ending = logger::Ending::kComplete;  // Of that log, so far.
  std::optional<std::int64_t> steps_to_log;           // That are left.
  std::int64_t unfinished_backward_passes = 0;        // When that log began.
  int exceptions = std::uncaught_exceptions();        // When the scope was made.
  // For its explanation.
  std::shared_ptr<const Snapshot> snapshot;
  engine::Bytes highest_count = 0;  // The most bytes in use that the census has seen.
  std::unordered_map<std::string_view, Explanation::Recomputation> replays;  // By module.
  // Made by dtr::checkpoint. While it lingers, operators on checkpoint tensors are still recorded.
  bool manual = false;
  bool open = false;
  bool warned = false;
};

// The scopes of one device, with their statistics and logs.
//
// Note [Lingering]
// People put backward() after the block, as with autocast:
//
//     with dtr.budget(limit):
//         loss = model(x)
//     loss.backward()
//
// So the last scope to close lingers while any of its tensors can be evicted. Nothing new is
// recorded then, but operators are still intercepted, so that they find their inputs and their
// writes are seen. The limit is still held, but is strict only in a backward pass over the scope's
// graph: other code never asked for a budget.
class Scopes final : private engine::Observer {
 public:
  Scopes(engine::Engine& engine, device::Device& device) : engine_(engine), device_(device) {}

  void open(std::shared_ptr<Scope> scope);
  void close(Scope& scope);
  void stop_lingering() { lingering_.reset(); }
  // For a forked child, which runs without a limit and must not write its parent's logs.
  void abandon_all();

  // A late backward pass is one over the graph of the scope that lingers.
  void set_late_backward(bool late) { late_backward_ = late; }
  bool in_late_backward() const { return late_backward_; }
  // Whether the code that is running has asked for a budget.
  bool is_binding() const { return any_open() || late_backward_; }

  bool any_open() const { return !open_.empty(); }
  bool any_logs() const { return !logs_.empty(); }
  bool records(bool reads_checkpoints) const {
    return any_open() || (reads_checkpoints && lingering_ && lingering_->manual);
  }
  // The tightest of each opener's innermost scope, else the lingering one, else null.
  Scope* governing() const { return any_open() ? governing_ : lingering_.get(); }
  // Those of that scope. REQUIRES: there is one.
  const Settings& settings() const {
    DTR_REQUIRE(governing() != nullptr);
    return governing()->settings;
  }

  // Calls visit(Scope&) for each scope that what is running now counts for.
  template <typename Visit>
  void for_each_counting(Visit visit) const {
    for (const auto& scope : open_) visit(*scope);
    if (lingering_ && late_backward_) visit(*lingering_);
  }

  // Adds what has happened since the last call to the scopes that it concerns.
  void update_statistics(bool in_late_backward = false);
  // What the engine does not count; update_statistics takes it from here.
  Stats& unreported() { return unreported_; }

  // Gives the scope this log in place of its own.
  void attach_log(Scope& scope, std::unique_ptr<logger::LogWriter> log);
  // The innermost open scope that has a log, else the innermost, else null.
  std::shared_ptr<Scope> logging_scope() const;
  void end_log(Scope& scope, logger::Ending ending, const Explanation& explanation);
  // The open logs will end so, unless they are to end badly already.
  void note_ending(logger::Ending ending);
  // Hears the engine's events beside the logs. May be null.
  void set_listener(engine::Observer* listener);
  // Drains the open scopes' logs into their files, and returns those.
  std::vector<std::shared_ptr<logger::LogFile>> drain_logs();
  void annotate(std::string_view text);

 private:
  void on_event(const engine::Event& event) override;
  void refresh();

  engine::Engine& engine_;
  device::Device& device_;
  std::vector<std::shared_ptr<Scope>> open_;
  std::shared_ptr<Scope> lingering_;
  Scope* governing_ = nullptr;
  bool late_backward_ = false;
  std::vector<logger::LogWriter*> logs_;
  engine::Observer* listener_ = nullptr;
  engine::Counters reported_;
  Stats unreported_;
};

}  // namespace dtr::runtime
