#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "engine/types.h"

namespace dtr::simulator {

// A limit as a user gives it: a size, a percentage of a log's unlimited peak, or none.
class Budget {
 public:
  Budget() = default;
  // Throws std::invalid_argument, listing the accepted forms.
  explicit Budget(std::string_view text);

  engine::Bytes resolve(engine::Bytes unlimited_peak) const;
  std::optional<double> percent() const;
  const std::string& text() const { return text_; }

 private:
  std::string text_ = "none";
  engine::Bytes bytes_ = engine::kNoLimit;
  // In billionths of a percent, because floating point would round some budgets the wrong way.
  std::optional<std::int64_t> share_;
};

}  // namespace dtr::simulator
