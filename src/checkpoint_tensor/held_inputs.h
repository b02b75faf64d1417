// Note [Uncheckpointed inputs]
// Weights, batches, small results and whatever cannot be replayed stay plain tensors. A record
// holds such an input by its storage, as an external value of the engine, so it is never converted,
// evicted or freed while a replay may need it. What remains is to notice a write in time:
//  - Operators that we intercept say so, and Runtime::before_write acts.
//  - From torch 2.13, a storage calls us when anyone else takes a mutable pointer to it.
//  - Memory that was shared beforehand (from_numpy) is copied as soon as it has been read.
//  - For the rest, a replay checks a sample of the bytes and the version, and fails if they
//  changed.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/util/flat_hash_map.h>

#include "device/device.h"
#include "engine/engine.h"

namespace dtr::checkpoint_tensor {

using engine::Bytes;

struct ByteRange {
  Bytes begin = 0;
  Bytes end = 0;

  static ByteRange viewed_by(const c10::TensorImpl& impl);
  Bytes size() const { return end - begin; }
};

// A view that was given other data still shares its base's version.
bool has_left_its_base(const at::TensorBase& tensor);

class HeldInputs {
 public:
  HeldInputs(engine::Engine& engine, device::Device& device) : engine_(engine), device_(device) {}

  // The value that stands for the storage's present contents, or null.
  engine::Value* find(const c10::StorageImpl* storage) const;
  // A new, live value for the tensor's storage. Only a `shared` one can be found.
  engine::Value& hold(const at::TensorBase& tensor, bool shared);
  // Turns a value that the engine has just been told to keep into a held input.
  void adopt(engine::Value& value, c10::Storage storage);
  // Gives the value its own copy of these bytes, and lets go of the storage.
  void copy(engine::Value& value, ByteRange range);

  // The value's bytes, for a replay of `reader`. Throws if they are no longer the recorded ones.
  c10::Storage view(const engine::Value& value, std::string_view reader) const;
  // The allocation that those bytes lie in.
  static const c10::DataPtr& buffer(const engine::Value& value);
  static Bytes bytes_of(const engine::Value& value);
  // Null once the bytes are copied.
  static const c10::Storage& storage_of(const engine::Value& value);
  // What would be freed if the value were gone.
  static Bytes bytes_held_for_history(const engine::Value& value);
  // Whether the tensor's memory can be written without any sign.
  bool is_exposed(const at::TensorBase& tensor) const;
  // For a way of lending memory that, unlike numpy(), leaves no mark on the storage.
  static void note_lent(const c10::Storage& storage);

  // A storage calls only once, and kernels that merely read use up that call. This renews it.
  void rewatch();

  Bytes copied_bytes() const { return copied_bytes_; }
  // Of all storages that the program was ever seen to have dropped while we held them; only grows.
  // Weights never count, however large they are.
  Bytes abandoned_bytes() const { return abandoned_bytes_; }
  // Looks at the newest held inputs, where batches and noise are, and at one other.
  void look_for_abandoned();

 private:
  class Held;
  static Held& held(const engine::Value& value);
  void share(engine::Value& value);

  engine::Engine& engine_;
  device::Device& device_;
  ska::flat_hash_map<const c10::StorageImpl*, engine::Value*> by_storage_;
  Bytes copied_bytes_ = 0;
  Bytes abandoned_bytes_ = 0;
  std::vector<Held*> unabandoned_;  // About in the order of their making.
  std::size_t next_to_look_at_ = 0;
  std::size_t calls_ = 0;
  bool has_new_inputs_ = false;
};

}  // namespace dtr::checkpoint_tensor
