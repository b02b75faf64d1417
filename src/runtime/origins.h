// Where plain storages came from, for explanations.
#pragma once

#include "checkpoint_tensor/checkpoint_storage.h"
#include "device/storage_map.h"
#include "runtime/verdict.h"

namespace dtr::runtime {

enum class Kind : std::uint8_t { kWeights, kGradients, kOptimizerState, kActivations, kWorkspace };

inline bool outlasts_steps(Kind kind) {
  return kind == Kind::kWeights || kind == Kind::kOptimizerState;
}

struct Origin {
  Kind kind = Kind::kActivations;
  Verdict reason = Verdict::kRecorded;  // For activations.
  // For a weight: how many tensors of its size its gradient and its optimizer will take.
  std::uint8_t gradients = 0;
  std::uint8_t states = 0;
  bool has_optimizer = false;
  std::int32_t rows = 0;  // Of a weight that a layer multiplies by.
  std::string_view module;
  std::string_view op;
};

// Of all devices. It keeps no storage alive. Members need the lock.
class Origins {
 public:
  static Origins& instance();

  // A weight or an optimizer's state stays one, whatever is noted of it later.
  void note(c10::StorageImpl& storage, const Origin& origin);
  // The same for one that a kernel has just made, which is quicker.
  void note_new(c10::StorageImpl& storage, const Origin& origin) {
    origins_.insert(storage, origin);
  }
  // The second storage has taken the buffer of the first.
  void move(const c10::StorageImpl& from, c10::StorageImpl& to);
  // Null if nothing has been noted.
  Origin* find(const c10::StorageImpl* storage) { return origins_.find(storage); }
  std::size_t size() const { return origins_.size(); }

  // Calls visit(const Origin&, Bytes) for each storage that holds memory on the device.
  template <typename Visit>
  void for_each_on(c10::Device device, Visit visit) {
    origins_.for_each([&](c10::StorageImpl& storage, const Origin& origin) {
      const auto* ours = checkpoint_tensor::CheckpointStorage::tracked(&storage);
      if (storage.device() != device || (ours != nullptr && !ours->value.load()->resident)) return;
      visit(origin, static_cast<engine::Bytes>(storage.nbytes()));
    });
  }

 private:
  device::StorageMap<Origin> origins_;
};

}  // namespace dtr::runtime
