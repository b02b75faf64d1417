#pragma once

#include <c10/core/TensorImpl.h>

#include <string_view>

#include "engine/contract.h"
#include "engine/types.h"

namespace dtr::checkpoint_tensor {

using engine::Bytes;

// A part of a storage.
struct ByteRange {
  Bytes begin = 0;
  Bytes end = 0;

  static ByteRange viewed_by(const c10::TensorImpl& impl) {
    if (impl.numel() == 0) return {};
    std::int64_t last = impl.storage_offset();
    if (impl.is_contiguous()) {
      last += impl.numel() - 1;
    } else {
      for (std::int64_t d = 0; d < impl.dim(); ++d) last += (impl.size(d) - 1) * impl.stride(d);
    }
    const auto item = static_cast<Bytes>(impl.itemsize());
    return {impl.storage_offset() * item, (last + 1) * item};
  }

  Bytes size() const { return end - begin; }
  bool operator==(const ByteRange&) const = default;

  // REQUIRES: the storage is on the host.
  std::string_view bytes_in(c10::StorageImpl& storage) const {
    DTR_REQUIRE(storage.device_type() == c10::kCPU);
    const auto* first = static_cast<const char*>(storage._mutable_data_ptr_no_checks().get());
    return {first + begin, static_cast<std::size_t>(size())};
  }
};

}  // namespace dtr::checkpoint_tensor
