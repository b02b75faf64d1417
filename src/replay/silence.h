#pragma once

#include <c10/util/Exception.h>

namespace dtr::replay {

// Drops this thread's C++ warnings while it exists.
class Silence final : private c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}

  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

}  // namespace dtr::replay
