#include "transfer/free_ranges.h"

namespace dtr::transfer {

std::optional<engine::Bytes> FreeRanges::take(Bytes length) {
  const auto found = by_length_.lower_bound({length, 0});
  if (found == by_length_.end()) return std::nullopt;
  const auto [whole, begin] = *found;
  remove(ranges_.find(begin));
  if (whole > length) add(begin + length, whole - length);
  return begin;
}

void FreeRanges::add(Bytes begin, Bytes length) {
  Bytes end = begin + length;
  if (const auto next = ranges_.find(end); next != ranges_.end()) {
    end += next->second;
    remove(next);
  }
  begin = take_tail(begin);
  ranges_.emplace(begin, end - begin);
  by_length_.emplace(end - begin, begin);
}

engine::Bytes FreeRanges::take_tail(Bytes end) {
  auto range = ranges_.lower_bound(end);
  if (range == ranges_.begin()) return end;
  const auto [begin, length] = *--range;
  if (begin + length != end) return end;
  remove(range);
  return begin;
}

void FreeRanges::remove(Ranges::iterator range) {
  by_length_.erase({range->second, range->first});
  ranges_.erase(range);
}

}  // namespace dtr::transfer
