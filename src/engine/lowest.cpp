#include "engine/lowest.h"

#include <algorithm>

namespace dtr::engine {

Bytes find_lowest_limit(Bytes peak, const std::function<bool(Bytes)>& completes) {
  constexpr Bytes kPrecisionParts = 400;
  constexpr Bytes kMarginParts = 50;
  for (Bytes fails = -1;;) {
    Bytes lowest = peak;
    while (lowest - fails > std::max<Bytes>(lowest / kPrecisionParts, 1)) {
      const Bytes middle = fails + (lowest - fails) / 2;
      (completes(middle) ? lowest : fails) = middle;
    }
    fails = lowest + lowest / kMarginParts;
    if (fails >= peak || fails == lowest || completes(fails)) return lowest;
  }
}

}  // namespace dtr::engine
