#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

namespace dtr::engine {

// Memory for objects of one type, side by side. On the heap each would lie between tensors, on a
// page of its own, and a small operator would feel the TLB misses. It shrinks only once it is
// empty. Not thread-safe.
template <typename T>
class Arena {
 public:
  void* allocate() {
    if (kUsesHeap) return new Block;
    ++in_use_;
    if (free_ != nullptr) {
      prefetch(free_->next);
      return std::exchange(free_, free_->next);
    }
    if (touched_ == slabs_.size() * kBlocksPerSlab) {
      slabs_.push_back(std::make_unique_for_overwrite<Slab>());
    }
    const std::size_t index = touched_++;
    Block* block = &(*slabs_[index / kBlocksPerSlab])[index % kBlocksPerSlab];
    prefetch(block + 1);
    return block;
  }

  void deallocate(void* memory) {
    if (kUsesHeap) return delete static_cast<Block*>(memory);
    free_ = new (memory) Block(free_);
    if (--in_use_ > 0) return;
    // The next step's objects lie in order again, and one long step does not keep its memory.
    free_ = nullptr;
    touched_ = 0;
    if (slabs_.size() > kKeptSlabs) slabs_.resize(kKeptSlabs);
  }

  void destroy(T* object) {
    std::destroy_at(object);
    deallocate(object);
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr bool kUsesHeap = true;  // Reuse would hide uses after free.
#else
  static constexpr bool kUsesHeap = false;
#endif
  static constexpr std::size_t kBlocksPerSlab = 256;
  static constexpr std::size_t kKeptSlabs = 64;

  union Block {
    Block() {}  // NOLINT(modernize-use-equals-default): it must leave the memory untouched.
    explicit Block(Block* next) : next(next) {}

    Block* next;
    alignas(T) std::array<std::byte, sizeof(T)> bytes;
  };
  using Slab = std::array<Block, kBlocksPerSlab>;

  // The next block was last used a whole step ago.
  static void prefetch(const Block* block) {
    constexpr std::size_t kCacheLine = 64;
    for (std::size_t offset = 0; block != nullptr && offset < sizeof(Block); offset += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const char*>(block) + offset, /*rw=*/1);
    }
  }

  std::vector<std::unique_ptr<Slab>> slabs_;
  Block* free_ = nullptr;
  std::size_t touched_ = 0;
  std::size_t in_use_ = 0;
};

}  // namespace dtr::engine
