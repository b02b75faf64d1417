#include "device/page_pool.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>

#include "engine/contract.h"

namespace dtr::device {
namespace {

using engine::round_up;

// Addresses cost nothing, and free space merges only within a region.
constexpr Bytes kLeastRegionBytes = Bytes{1} << 30;
constexpr int kMostRunsTried = 16;

Bytes page_bytes() {
  static const Bytes bytes = sysconf(_SC_PAGESIZE);
  return bytes;
}

Bytes with_sizes(Bytes region_bytes) {
  return region_bytes + region_bytes / PagePool::kLeastBytes * Bytes{sizeof(std::uint16_t)};
}

}  // namespace

PagePool::~PagePool() {
  for (const Region& region : regions_)
    munmap(std::bit_cast<void*>(region.begin), with_sizes(region.bytes));
}

void* PagePool::take_warm(Bytes bytes) {
  DTR_REQUIRE(bytes >= kLeastBytes);
  return note_taken(find_warm(round_up(bytes, kAlignment)), bytes);
}

void* PagePool::take(Bytes bytes) {
  void* block = take_warm(bytes);
  return block != nullptr ? block : note_taken(find_cold(round_up(bytes, kAlignment)), bytes);
}

void* PagePool::note_taken(void* block, Bytes bytes) {
  if (block == nullptr) return nullptr;
  used_bytes_ += round_up(bytes, kAlignment);
  if (bytes <= kLargestSpare) {
    *small_size_of(std::bit_cast<Address>(block)) = static_cast<std::uint16_t>(bytes);
  } else {
    large_sizes_.emplace(std::bit_cast<Address>(block), bytes);
  }
  return block;
}

// Null if the address is in no region.
std::uint16_t* PagePool::small_size_of(Address block) {
  for (const Region& region : regions_) {
    const Bytes offset = block - region.begin;
    if (offset >= 0 && offset < region.bytes) return region.small_sizes + offset / kLeastBytes;
  }
  return nullptr;
}

Bytes PagePool::size_of(void* block) {
  const std::uint16_t* small = small_size_of(std::bit_cast<Address>(block));
  if (small == nullptr) return 0;
  const auto large =
      *small == 0 ? large_sizes_.find(std::bit_cast<Address>(block)) : large_sizes_.end();
  return large == large_sizes_.end() ? *small : large->second;
}

void* PagePool::find_warm(Bytes bytes) {
  if (bytes <= kLargestSpare && !spares_[bytes / kAlignment].empty()) {
    std::vector<Address>& spares = spares_[bytes / kAlignment];
    const Address block = spares.back();
    spares.pop_back();
    spare_bytes_ -= bytes;
    return std::bit_cast<void*>(block);
  }
  if (warm_.lower_bound({bytes, 0}) == warm_.end()) merge_spares();
  const auto best = warm_.lower_bound({bytes, 0});
  return best == warm_.end() ? nullptr : use(best->second, bytes);
}

void* PagePool::find_cold(Bytes bytes) {
  if (const Address begin = find_mostly_warm(bytes); begin != 0) return use(begin, bytes);
  if (cold_.lower_bound({bytes, 0}) == cold_.end() && !add_region(bytes)) return nullptr;
  return use(cold_.lower_bound({bytes, 0})->second, bytes);
}

// A place that holds one of the longest warm runs and some free space beside it, or 0.
PagePool::Address PagePool::find_mostly_warm(Bytes bytes) const {
  int tried = 0;
  for (auto warm = warm_.rbegin(); warm != warm_.rend() && tried < kMostRunsTried;
       ++warm, ++tried) {
    const auto start = free_.find(warm->second);
    Address end = start->first;
    for (auto run = start; run != free_.end() && run->first == end && end - start->first < bytes;
         ++run) {
      end += run->second.bytes;
    }
    end = std::min(end, start->first + bytes);
    Address begin = start->first;
    for (auto run = start; run != free_.begin() && end - begin < bytes;) {
      --run;
      if (run->first + run->second.bytes != begin) break;
      begin = run->first;
    }
    if (end - begin >= bytes) return end - bytes;
  }
  return 0;
}

bool PagePool::add_region(Bytes bytes) {
  // The smaller size is for a process whose address space is limited.
  for (const Bytes wanted : {std::max(bytes, kLeastRegionBytes), bytes}) {
    const Bytes size = round_up(wanted, page_bytes());
    void* region =
        mmap(nullptr, with_sizes(size), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (region == MAP_FAILED) continue;
    const auto begin = std::bit_cast<Address>(region);
    regions_.push_back({begin, size, std::bit_cast<std::uint16_t*>(begin + size)});
    add_run(begin, size, /*warm=*/false);
    return true;
  }
  return false;
}

void* PagePool::use(Address begin, Bytes bytes) {
  cut_out(begin, begin + bytes);
  return std::bit_cast<void*>(begin);
}

void PagePool::give_back(void* block) {
  const auto begin = std::bit_cast<Address>(block);
  const Bytes bytes = round_up(size_of(block), kAlignment);
  DTR_REQUIRE(bytes > 0);
  used_bytes_ -= bytes;
  if (bytes > kLargestSpare) {
    large_sizes_.erase(begin);
    return add_run(begin, bytes, /*warm=*/true);
  }
  *small_size_of(begin) = 0;
  spares_[bytes / kAlignment].push_back(begin);
  spare_bytes_ += bytes;
}

void PagePool::merge_spares() {
  for (Bytes bytes = kAlignment; spare_bytes_ > 0; bytes += kAlignment) {
    std::vector<Address>& spares = spares_[bytes / kAlignment];
    for (const Address block : spares) add_run(block, bytes, /*warm=*/true);
    spare_bytes_ -= bytes * std::ssize(spares);
    spares.clear();
  }
}

void PagePool::cool_down_to(Bytes bytes) {
  if (warm_bytes() > bytes) merge_spares();
  while (warm_bytes_ > std::max<Bytes>(bytes, 0)) {
    const auto [length, start] = *warm_.begin();
    const Address end = start + length;
    const Address begin =
        std::max(start, (end - (warm_bytes_ - bytes)) / page_bytes() * page_bytes());
    cut_out(begin, end);
    add_run(begin, end - begin, /*warm=*/false);
    // Whole pages only. Those at the ends may be whole now, together with a cold neighbour.
    const auto& [cold_begin, cold] = *std::prev(free_.upper_bound(begin));
    const Address first =
        std::max(round_up(cold_begin, page_bytes()), begin / page_bytes() * page_bytes());
    const Address last = std::min((cold_begin + cold.bytes) / page_bytes() * page_bytes(),
                                  round_up(end, page_bytes()));
    if (first < last) madvise(std::bit_cast<void*>(first), last - first, MADV_DONTNEED);
  }
}

void PagePool::cut_out(Address begin, Address end) {
  const auto first = std::prev(free_.upper_bound(begin));
  const auto [first_begin, first_run] = *first;
  Address reached = first_begin;
  bool ends_warm = false;
  for (auto run = first; reached < end; run = remove_run(run)) {
    DTR_REQUIRE(run != free_.end() && run->first == reached);
    reached += run->second.bytes;
    ends_warm = run->second.warm;
  }
  if (first_begin < begin) add_run(first_begin, begin - first_begin, first_run.warm);
  if (end < reached) add_run(end, reached - end, ends_warm);
}

void PagePool::add_run(Address begin, Bytes bytes, bool warm) {
  auto next = free_.lower_bound(begin);
  DTR_REQUIRE(next == free_.end() || next->first >= begin + bytes);
  if (next != free_.end() && next->first == begin + bytes && next->second.warm == warm) {
    bytes += next->second.bytes;
    next = remove_run(next);
  }
  if (next != free_.begin()) {
    const auto previous = std::prev(next);
    if (previous->first + previous->second.bytes == begin && previous->second.warm == warm) {
      begin = previous->first;
      bytes += previous->second.bytes;
      remove_run(previous);
    }
  }
  free_.emplace_hint(next, begin, Run{bytes, warm});
  (warm ? warm_ : cold_).emplace(bytes, begin);
  if (warm) warm_bytes_ += bytes;
}

PagePool::Runs::iterator PagePool::remove_run(Runs::iterator run) {
  const auto [bytes, warm] = run->second;
  (warm ? warm_ : cold_).erase({bytes, run->first});
  if (warm) warm_bytes_ -= bytes;
  return free_.erase(run);
}

}  // namespace dtr::device
