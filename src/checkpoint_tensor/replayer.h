#pragma once

#include "checkpoint_tensor/record.h"
#include "engine/backend.h"

namespace dtr::checkpoint_tensor {

class Runtime;

// The engine's backend: frees real buffers, and fills them again by running records.
class Replayer final : public engine::Backend {
 public:
  explicit Replayer(Runtime& runtime) : runtime_(runtime) {}

  engine::Bytes bytes_in_use() override;
  void replay(const engine::Operator& op, std::span<const engine::ReplayOutput> outputs) override;
  bool may_evict(const engine::Value& value) override;
  void free(engine::Value& value) override;

 private:
  void check_same_engine(const Record& record, std::string_view name) const;

  Runtime& runtime_;
};

}  // namespace dtr::checkpoint_tensor
