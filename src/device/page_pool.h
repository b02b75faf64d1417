// Note [Resident memory]
// A limit on tensor bytes says little about the process if the C library keeps what is freed. Its
// heap puts small, lasting objects between large blocks, and can then give none of them back:
//
//     cache = torch.cat([cache, token], 1)   # No hole that an earlier cache left is large enough.
//
// Mapping each tensor by itself would be exact, but pays a page fault for every page, every time.
// So under a budget blocks come from regions of our own, in which free space merges. Freed
// pages are warm: still resident, and free to use again. When a block needs cold pages, as many
// warm ones go back to the system as keeps the total within bounds.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <unordered_map>
#include <vector>

#include "engine/types.h"

namespace dtr::device {

using engine::Bytes;

// Not thread-safe.
class PagePool {
 public:
  static constexpr Bytes kAlignment = 64;
  // A smaller tensor is mostly the objects around it, which are on the C library's heap anyway.
  static constexpr Bytes kLeastBytes = 1024;
  static constexpr Bytes kLargestSpare = Bytes{16} * 1024;

  PagePool() = default;
  PagePool(const PagePool&) = delete;
  PagePool& operator=(const PagePool&) = delete;
  ~PagePool();

  // REQUIRES for both: at least kLeastBytes.
  // Null if no warm run of pages is large enough.
  void* take_warm(Bytes bytes);
  // Null if the system has no memory.
  void* take(Bytes bytes);
  // The bytes that were asked for, or 0 if the block is not from this pool.
  Bytes size_of(void* block);
  void give_back(void* block);
  // Returns warm pages to the system, the shortest runs first, until at most `bytes` are left.
  void cool_down_to(Bytes bytes);

  Bytes used_bytes() const { return used_bytes_; }
  Bytes warm_bytes() const { return warm_bytes_ + spare_bytes_; }

 private:
  using Address = std::intptr_t;
  struct Run {
    Bytes bytes;
    bool warm;
  };
  struct Region {
    Address begin;
    Bytes bytes;
    // The size of the small block that begins in each kLeastBytes, else 0. Unlike a hash table, it
    // has neighbouring blocks in one cache line. It is mapped after the region.
    std::uint16_t* small_sizes;
  };
  using Runs = std::map<Address, Run>;
  using BySize = std::set<std::pair<Bytes, Address>>;

  void* find_warm(Bytes bytes);
  void* find_cold(Bytes bytes);
  void* note_taken(void* block, Bytes bytes);
  std::uint16_t* small_size_of(Address block);
  void merge_spares();
  Address find_mostly_warm(Bytes bytes) const;
  bool add_region(Bytes bytes);
  void* use(Address begin, Bytes bytes);
  void cut_out(Address begin, Address end);
  void add_run(Address begin, Bytes bytes, bool warm);
  Runs::iterator remove_run(Runs::iterator run);

  // Small blocks that were given back, by size. Finding a place costs as much as a small operator,
  // so they are merged into the runs only when those cannot serve.
  std::array<std::vector<Address>, kLargestSpare / kAlignment + 1> spares_;
  Bytes spare_bytes_ = 0;
  Runs free_;  // Neighbours that are both warm, or both cold, are one run.
  BySize warm_;
  BySize cold_;
  std::vector<Region> regions_;
  std::unordered_map<Address, Bytes> large_sizes_;
  Bytes used_bytes_ = 0;
  Bytes warm_bytes_ = 0;  // In runs.
};

}  // namespace dtr::device
