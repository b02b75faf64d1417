#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace dtr::engine {

// Keeps objects for reuse. Every step builds and frees the same graph, and the heap's work for that
// costs a small operator more than all other bookkeeping. Not thread-safe.
template <typename T>
class Spares {
 public:
  // As it was given back, or else new.
  T* take() {
    if (spares_.empty()) return new T;
    T* object = spares_.back().release();
    spares_.pop_back();
    return object;
  }

  void give(T* object) {
    std::unique_ptr<T> owned(object);
    if (spares_.size() < kMost) spares_.push_back(std::move(owned));
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr std::size_t kMost = 0;  // Reuse would hide uses after free.
#else
  static constexpr std::size_t kMost = 1 << 14;
#endif

  std::vector<std::unique_ptr<T>> spares_;
};

}  // namespace dtr::engine
