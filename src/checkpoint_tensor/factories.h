#pragma once

namespace dtr::checkpoint_tensor {

// Operators without a tensor argument, such as zeros and randn, never reach our dispatch key, and
// an accelerator's allocator does not announce them. From this call on, room is made for them too.
void watch_factories();

}  // namespace dtr::checkpoint_tensor
