#pragma once

#include "engine/arena.h"
#include "engine/contract.h"
#include "locking/lock.h"

namespace dtr::checkpoint_tensor {

// Puts the objects of a final class T in an arena. REQUIRES: they are made and destroyed under the
// lock.
template <typename T>
struct Recycled {
  static void* operator new(std::size_t /*size*/) { return arena().allocate(); }
  static void operator delete(void* memory) { arena().deallocate(memory); }

 private:
  friend T;
  Recycled() = default;

  static engine::Arena<T>& arena() {
    DTR_REQUIRE(locking::is_locked());
    static auto* const blocks = new engine::Arena<T>;
    return *blocks;
  }
};

}  // namespace dtr::checkpoint_tensor
