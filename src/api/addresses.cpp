#include "api/addresses.h"

#include <c10/core/Event.h>

#include "checkpoint_tensor/byte_range.h"
#include "checkpoint_tensor/exposure.h"
#include "checkpoint_tensor/kernel_scope.h"
#include "locking/lock.h"
#include "operators/arguments.h"
#include "runtime/inputs/unwatched_writes.h"
#include "runtime/runtime.h"

namespace dtr::internal {

using checkpoint_tensor::CheckpointStorage;
using checkpoint_tensor::peek_storage;

// A kernel that we have called is done with its addresses when it returns.
void note_address_taken(const c10::Storage& storage) {
  if (!storage || checkpoint_tensor::KernelScope::active()) return;
  const locking::Lock lock;
  runtime::Process& process = runtime::Process::get(lock);
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  process.exposures.addressed.insert(impl);
  if (runtime::Runtime::any_active()) before_address_leaves(process.writes, impl);
}

bool is_address_taken(const at::Tensor& tensor) {
  const c10::StorageImpl* storage = peek_storage(tensor);
  const locking::Lock lock;
  return storage != nullptr && runtime::Process::get(lock).exposures.addressed.contains(storage);
}

void before_export(const at::Tensor& tensor, bool waits) {
  c10::StorageImpl* storage = peek_storage(tensor);
  if (storage == nullptr || checkpoint_tensor::KernelScope::active()) return;
  const bool was_ours = CheckpointStorage::tracked(storage) != nullptr;
  static_cast<void>(tensor.has_storage());  // See Note [Access from outside the dispatcher].
  std::optional<c10::Stream> stream;
  {
    const locking::Lock lock;
    runtime::Process::get(lock).exposures.exposed.insert(*storage);
    if (runtime::Runtime::any_active())
      before_address_leaves(runtime::Process::get(lock).writes, *storage);
    if (was_ours && waits) {
      device::Device& device = runtime::Runtime::get(lock, storage->device()).device();
      if (device.has_written(storage->_mutable_data_ptr_no_checks()) && !device.is_capturing())
        stream = device.current_stream();
    }
  }
  if (!stream) return;
  c10::Event written(stream->device_type());
  written.record(*stream);
  locking::block_on([&] { written.synchronize(); });
}

void note_exposed(const at::Tensor& tensor) {
  c10::StorageImpl* storage = peek_storage(tensor);
  const locking::Lock lock;
  if (storage != nullptr) runtime::Process::get(lock).exposures.exposed.insert(*storage);
}

MemorySpan find_memory_span(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  c10::StorageImpl* storage = peek_storage(impl);
  if (!operators::is_ordinary(impl)) return {reinterpret_cast<std::uintptr_t>(&impl), 0, 1};
  const auto range = checkpoint_tensor::ByteRange::viewed_by(impl);
  // Two plain storages may lie over the same memory. Ours do not, and may have none.
  const bool is_placed = CheckpointStorage::tracked(storage) == nullptr && !impl.is_meta();
  const auto start =
      is_placed ? reinterpret_cast<std::uintptr_t>(storage->_mutable_data_ptr_no_checks().get())
                : 0;
  return {is_placed ? 0 : reinterpret_cast<std::uintptr_t>(storage), start + range.begin,
          start + range.end};
}

}  // namespace dtr::internal
