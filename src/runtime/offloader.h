#pragma once

#include <memory>
#include <string>

#include "checkpoint_tensor/slot.h"
#include "engine/link.h"
#include "transfer/destination.h"

namespace dtr::runtime {

class Runtime;

// Where a scope offloads to. Both are empty if it does not.
struct Offloading {
  std::shared_ptr<transfer::Destination> destination;
  engine::Bytes limit = 0;
};

// Carries out the engine's transfers; see Note [Transfers]. All members need the lock, and keep it.
class Offloader {
 public:
  explicit Offloader(Runtime& runtime) : runtime_(runtime) {}

  // Returns the link for the engine.
  engine::Link use(const Offloading& offloading);
  // The link with its latest speed.
  engine::Link revise(engine::Link link) const;

  // As Backend's.
  bool begin_store(engine::Value& value);
  bool end_store(engine::Value& value);
  void begin_fetch(engine::Value& value);
  void end_fetch(engine::Value& value);
  void abandon_fetch(engine::Value& value);

  // The next fetch of this value maps its copy, and takes no buffer. Null ends that.
  void map_instead_of_fetching(const engine::Value* value) { to_map_ = value; }
  // From now on a constant is used on this stream, after all that its last one has done with it.
  void pass_to_stream(engine::Value& value, const std::optional<c10::Stream>& stream);

  // Why a refusal was not avoided by offloading, as a sentence or two. May be empty.
  std::string describe_obstacles() const;

 private:
  void await(engine::Value& value);
  void warn(const std::exception& error);

  Runtime& runtime_;
  std::shared_ptr<transfer::Destination> destination_;
  engine::Bytes limit_ = 0;
  std::string last_failure_;
  const engine::Value* to_map_ = nullptr;
  engine::Nanos modelled_wait_ = 0;  // As of the last transfer.
};

}  // namespace dtr::runtime
