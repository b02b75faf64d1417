#include "checkpoint_tensor/exposure.h"

#include <ATen/MapAllocator.h>
#include <sys/stat.h>

#include "checkpoint_tensor/checkpoint_tensor_impl.h"

namespace dtr::checkpoint_tensor {
namespace {

std::atomic<c10::DeleterFnPtr> slice_deleter = nullptr;  // Its context is the whole storage.

const at::MapAllocator* mapping_of(c10::StorageImpl& storage) {
  return at::MapAllocator::fromDataPtr(whole_storage_of(storage)._mutable_data_ptr_no_checks());
}

bool is_loaded_weight(const at::TensorBase& tensor, bool may_be_a_weight) {
  if (!is_in_private_mapping(*peek_storage(tensor))) return false;
  return may_be_a_weight || is_trained_leaf(tensor);
}

}  // namespace

bool Exposures::is_exposed(const at::TensorBase& tensor, bool is_held_in_place,
                           bool may_be_a_weight) const {
  c10::StorageImpl* storage = peek_storage(tensor);
  if (const auto* ours = CheckpointStorage::from(storage); ours != nullptr && ours->exposed) {
    return true;
  }
  if (exposed.contains(storage)) return true;
  // share_memory_() takes a storage's allocator away, and borrowing makes it unresizable.
  const c10::Allocator* allocator = storage->allocator();
  if (allocator != nullptr && storage->resizable()) return false;
  const bool is_allocated =
      allocator != nullptr && allocator->is_simple_data_ptr(storage->_mutable_data_ptr_no_checks());
  if (!is_allocated && !is_loaded_weight(tensor, may_be_a_weight)) return true;
  // numpy() also makes a storage unresizable, for good. We notice a live array by the extra
  // reference that it holds.
  const bool has_base = tensor.is_view() && !has_left_its_base(tensor);
  return !is_held_in_place && holders(*storage) > (has_base ? 2 : 1);
}

bool has_left_its_base(const at::TensorBase& tensor) {
  return tensor.is_view() && peek_storage(tensor) != peek_storage(tensor._base());
}

bool is_in_private_mapping(c10::StorageImpl& storage) {
  const auto* mapping = mapping_of(storage);
  constexpr int kShared = at::ALLOCATOR_MAPPED_SHARED | at::ALLOCATOR_MAPPED_SHAREDMEM;
  return mapping != nullptr && (mapping->flags() & kShared) == 0;
}

void learn_storage_slices(const c10::Storage& whole, const c10::Storage& slice) {
  const c10::DataPtr& data = slice.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  if (data.get_context() == whole.unsafeGetStorageImpl()) slice_deleter = data.get_deleter();
}

c10::StorageImpl& whole_storage_of(c10::StorageImpl& storage) {
  const c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
  const bool is_slice = data.get_deleter() == slice_deleter.load(std::memory_order_relaxed);
  return is_slice ? *static_cast<c10::StorageImpl*>(data.get_context()) : storage;
}

std::optional<FileStamp> stamp_of_mapped_file(c10::StorageImpl& storage) {
  const auto* mapping =
      storage.resizable() && storage.allocator() != nullptr ? nullptr : mapping_of(storage);
  struct stat file {};
  if (mapping == nullptr || stat(mapping->filename(), &file) != 0) return std::nullopt;
  constexpr std::int64_t kNanosPerSecond = 1'000'000'000;
  return FileStamp{file.st_ino, file.st_mtim.tv_sec * kNanosPerSecond + file.st_mtim.tv_nsec};
}

// A file that was replaced or removed lives on, unchanged, behind its mapping.
bool has_been_rewritten(c10::StorageImpl& storage, const FileStamp& then) {
  const auto now = stamp_of_mapped_file(storage);
  return now && now->inode == then.inode && now->modified != then.modified;
}

}  // namespace dtr::checkpoint_tensor
