#include "device/page_pool.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <catch2/catch.hpp>
#include <cstring>
#include <random>
#include <span>

namespace dtr::device {
namespace {

constexpr Bytes kMegabyte = 1 << 20;

Bytes resident_bytes_at(void* first, Bytes bytes) {
  const Bytes page = sysconf(_SC_PAGESIZE);
  std::vector<unsigned char> pages(bytes / page);
  REQUIRE(mincore(first, bytes, pages.data()) == 0);
  return page * std::ranges::count_if(pages, [](unsigned char flags) { return (flags & 1) != 0; });
}

}  // namespace

TEST_CASE("freed neighbours merge, and are used again while they are warm") {
  PagePool pool;
  void* first = pool.take(kMegabyte);
  void* second = pool.take(kMegabyte);
  CHECK(pool.take_warm(PagePool::kLeastBytes) == nullptr);
  pool.give_back(second);
  pool.give_back(first);
  CHECK(pool.take_warm(2 * kMegabyte + 1) == nullptr);
  CHECK(pool.take(3 * kMegabyte) == first);
  CHECK(pool.warm_bytes() == 0);
  CHECK(pool.used_bytes() == 3 * kMegabyte);
}

TEST_CASE("cooling down gives pages back to the system") {
  PagePool pool;
  void* block = pool.take(8 * kMegabyte);
  madvise(block, 8 * kMegabyte, MADV_NOHUGEPAGE);
  std::memset(block, 1, 8 * kMegabyte);
  pool.give_back(block);
  CHECK(resident_bytes_at(block, 8 * kMegabyte) == 8 * kMegabyte);
  pool.cool_down_to(3 * kMegabyte);
  CHECK(resident_bytes_at(block, 8 * kMegabyte) == 3 * kMegabyte);
  CHECK(pool.warm_bytes() == 3 * kMegabyte);
}

TEST_CASE("a request that no system can meet gives null") {
  CHECK(PagePool().take(Bytes{1} << 60) == nullptr);
}

TEST_CASE("blocks of any size keep their bytes, whatever is freed and cooled beside them") {
  PagePool pool;
  std::mt19937 random(Catch::rngSeed());
  std::vector<std::span<char>> blocks(40);
  bool all_intact = true;
  for (int round = 0; round < 5000; ++round) {
    const std::size_t index = random() % blocks.size();
    const auto mark = static_cast<char>(index + 1);
    std::span<char>& block = blocks[index];
    all_intact = all_intact && std::ranges::count(block, mark) == std::ssize(block);
    if (!block.empty()) pool.give_back(block.data());
    const auto bytes = static_cast<Bytes>(PagePool::kLeastBytes + random() % 30'000);
    block = {static_cast<char*>(pool.take(bytes)), static_cast<std::size_t>(bytes)};
    all_intact = all_intact && reinterpret_cast<Bytes>(block.data()) % PagePool::kAlignment == 0;
    all_intact = all_intact && pool.size_of(block.data()) == bytes;
    std::ranges::fill(block, mark);
    const auto most = static_cast<Bytes>(random() % 100'000);
    pool.cool_down_to(most);
    all_intact = all_intact && pool.warm_bytes() <= most;
  }
  CHECK(all_intact);
}

}  // namespace dtr::device
