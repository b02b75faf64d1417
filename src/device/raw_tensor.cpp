#include "device/raw_tensor.h"

#include <ATen/core/Tensor.h>

namespace dtr::device {

c10::Storage borrow_storage(const void* data, engine::Bytes bytes, c10::Device device) {
  return {c10::Storage::use_byte_size_t(), static_cast<std::size_t>(bytes),
          c10::DataPtr(const_cast<void*>(data), device)};
}

c10::DataPtr skip(c10::DataPtr buffer, engine::Bytes bytes) {
  if (bytes == 0) return buffer;
  char* const data = static_cast<char*>(buffer.get()) + bytes;
  const c10::DeleterFnPtr deleter = buffer.get_deleter();
  return {data, buffer.release_context(), deleter, buffer.device()};
}

void copy_bytes(void* target, c10::Device targets_device, const void* source,
                c10::Device sources_device, engine::Bytes bytes) {
  auto keys = c10::impl::tls_local_dispatch_key_set();
  keys.included_ = c10::DispatchKeySet(c10::DispatchKey::BackendSelect);
  keys.excluded_ = keys.excluded_ | c10::autograd_dispatch_keyset_with_ADInplaceOrView;
  const c10::impl::ForceDispatchKeyGuard guard(keys);
  const auto as_tensor = [&](const void* data, c10::Device device) {
    auto impl = c10::make_intrusive<c10::TensorImpl>(
        c10::TensorImpl::VIEW, borrow_storage(data, bytes, device),
        c10::DispatchKeySet(c10::computeDispatchKey(c10::kByte, c10::kStrided, device)),
        caffe2::TypeMeta::Make<std::uint8_t>());
    impl->set_sizes_contiguous({bytes});
    return at::Tensor(std::move(impl));
  };
  as_tensor(target, targets_device).copy_(as_tensor(source, sources_device), /*non_blocking=*/true);
}

}  // namespace dtr::device
