#pragma once

#include <vector>

#include "engine/contract.h"
#include "engine/graph.h"

namespace dtr::engine {

// A policy's own record for each value. A new value finds what an earlier one left in its slot.
template <typename Record, Record kUnwritten = Record{}>
class SlotTable {
 public:
  Record& operator[](const Value& value) {
    if (value.slot >= records_.size()) records_.resize(2 * std::size_t{value.slot} + 1, kUnwritten);
    return records_[value.slot];
  }
  // REQUIRES: the slot's record was written before. Spares a visit to the value.
  Record& at_slot(std::uint32_t slot) {
    DTR_REQUIRE(slot < records_.size());
    return records_[slot];
  }
  Record get(const Value& value) const {
    return value.slot < records_.size() ? records_[value.slot] : kUnwritten;
  }

 private:
  std::vector<Record> records_;
};

}  // namespace dtr::engine
