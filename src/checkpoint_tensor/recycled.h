#pragma once

#include "engine/spares.h"

namespace dtr::checkpoint_tensor {

// Makes a final class T reuse its memory. REQUIRES: it is made and destroyed under the lock.
template <typename T>
struct Recycled {
  static void* operator new(std::size_t /*size*/) { return spares().take(); }
  static void operator delete(void* memory) { spares().give(static_cast<Block*>(memory)); }

 private:
  friend T;
  Recycled() = default;

  struct Block {
    alignas(T) std::byte bytes[sizeof(T)];  // NOLINT(modernize-avoid-c-arrays)
  };

  static engine::Spares<Block>& spares() {
    static auto* const blocks = new engine::Spares<Block>;
    return *blocks;
  }
};

}  // namespace dtr::checkpoint_tensor
