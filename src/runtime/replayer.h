#pragma once

#include "engine/backend.h"
#include "replay/recipe.h"
#include "runtime/running_kernels.h"

namespace dtr::runtime {

class Runtime;

// The engine's backend: frees real buffers, and fills them again by running recipes. It
// passes transfers on to the Offloader.
class Replayer final : public engine::Backend {
 public:
  explicit Replayer(Runtime& runtime) : runtime_(runtime) {}

  engine::Bytes bytes_in_use() override;
  bool replay(const engine::Operator& op, std::span<const engine::ReplayOutput> outputs) override;
  bool replay_by_tiles(const engine::Operator& op, std::span<const engine::ReplayOutput> outputs,
                       const engine::TiledRun& run) override;
  void surrender(engine::Value& value) override;
  bool may_rerun(const engine::Operator& op) override;
  bool may_evict(const engine::Value& value) override;
  void free(engine::Value& value) override;
  void on_resident(engine::Value& value) override;
  bool begin_store(engine::Value& value) override;
  bool end_store(engine::Value& value) override;
  void begin_fetch(engine::Value& value) override;
  bool try_to_begin_fetch(engine::Value& value) override;
  void end_fetch(engine::Value& value) override;
  void abandon_fetch(engine::Value& value) override;
  void discard_copy(engine::Value& value) override;

 private:
  struct Flight;

  void begin_replay(Flight& flight);
  void check_may_replay(const engine::Operator& op);
  void copy_written_inputs(Flight& flight);
  void end_replay(Flight& flight);
  void account(const engine::Operator& op, engine::Nanos host_time);

  Runtime& runtime_;
};

}  // namespace dtr::runtime
